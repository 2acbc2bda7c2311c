//! The task that takes a sandbox through its states.

use std::{
    fs::File,
    future::pending,
    os::unix::net::UnixStream,
    sync::Arc,
    time::{Duration, SystemTime},
};

use lamina_cache::Attachment;
use lamina_proto::{
    describe,
    inner::v1::{BootRequest, ShutdownRequest},
    v1::{ExtendSandboxRequest, Sandbox, StopCause, sandbox::State, stop_cause::Kind},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tonic::transport::Channel;

use super::{
    Agent, Launch, Tether, activity::Activity, boot::Resources, commands::Commands, service::Server,
};
use crate::{
    error::{Context, Error, Result},
    process::Table,
    sandbox::spec::{DEFAULT_GRACE, duration},
    state::{Claim, PROCESSES, Record, Sandboxes},
    vm::Console,
};

/// How long a guest has to flush its upper, beyond the grace of its commands.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(120);

/// What a caller asks of the lifecycle.
pub(super) enum Order {
    /// With no grace, the VM is killed at once.
    Stop {
        grace: Option<Duration>,
        drained: bool,
    },
    Extend(ExtendSandboxRequest, oneshot::Sender<Result<Sandbox>>),
}

/// Why a running sandbox stops, and how gently.
struct Ending {
    kind: Kind,
    message: String,
    grace: Option<Duration>,
}

impl Ending {
    fn new(kind: Kind, message: impl Into<String>, grace: Option<Duration>) -> Self {
        Self { kind, message: message.into(), grace }
    }
}

struct Lifecycle {
    launch: Launch,
    claim: Claim,
    record: Record,
    host: Tether,
    server: Option<Server>,
}

pub(super) async fn run(host: UnixStream, lock: File) -> Result<()> {
    let (host, launch, request) = Tether::accept(host).await.doing(|| "read the host's request")?;
    let sandboxes = Sandboxes::open(&launch.sandboxes)?;
    let record = sandboxes
        .read(&launch.id)
        .await?
        .ok_or_else(|| Error::SandboxNotFound(launch.id.to_string()))?;
    let claim = Claim::new(sandboxes, launch.id.clone(), lock);
    let mut this = Lifecycle { launch, claim, record, host, server: None };

    let console = Console::new()?;
    let mut cause = match this.live(request, &console).await {
        Ok(Ending { kind, message, .. }) => {
            StopCause { kind: kind.into(), message, ..StopCause::default() }
        }
        Err(error) => {
            let kind = if this.record.state() == State::Starting {
                Kind::BootFailed
            } else {
                Kind::Crashed
            };
            let reason = error.reason().token().into();
            StopCause {
                kind: kind.into(),
                message: describe(&error),
                reason,
                ..StopCause::default()
            }
        }
    };
    if matches!(cause.kind(), Kind::BootFailed | Kind::Crashed) {
        cause.console_tail = console.into_tail().await;
    }
    this.record.stop(cause);
    let saved = this.claim.save(&this.record).await;
    let released = this.claim.release();
    this.host.tell(&this.record.public()).await;
    if let Some(server) = this.server {
        server.stop().await;
    }
    saved.and(released)
}

impl Lifecycle {
    /// Nothing of the VM is left when this returns.
    async fn live(&mut self, request: BootRequest, console: &Console) -> Result<Ending> {
        let (blobs, folder) = (self.launch.blobs.attach().await?, self.claim.folder());
        let mut resources =
            Resources::acquire(&self.launch, &self.record.spec, blobs.paths(), &folder, console)
                .await?;
        let running = async {
            let (channel, table) = self.boot(&mut resources, &blobs, request).await?;
            let (activity, agent) = (Activity::default(), Agent::new(channel.clone()));
            let commands =
                Arc::new(Commands::new(&self.launch, agent.clone(), table, activity.clone()));
            let (orders, inbox) = mpsc::channel(16);
            let server = Server::start(&folder, channel, &commands, &resources, &activity, orders);
            self.server = Some(server.await?);
            Ok((agent, activity, commands, inbox))
        };
        let (agent, activity, commands, mut inbox) = match running.await {
            Ok(running) => running,
            Err(error) => {
                resources.vm.kill().await;
                return Err(error);
            }
        };
        self.record.status.ports = resources.ports.forward(&agent, &activity);
        self.record.status.vmm_pid = resources.vm.pid();

        let mut ending = self.serve(&mut resources, &blobs, &activity, &mut inbox).await;
        if let Ok(Ending { grace: Some(grace), message, .. }) = &mut ending {
            match self.shut_down(agent, *grace, &mut inbox).await {
                Ok(()) => commands.drain().await,
                Err(error) => *message += &format!("; it was killed, since {}", describe(&error)),
            }
        }
        drop(inbox);
        resources.vm.kill().await;
        commands.abandon().await;
        ending
    }

    async fn boot(
        &mut self,
        resources: &mut Resources,
        blobs: &Attachment,
        request: BootRequest,
    ) -> Result<(Channel, Table)> {
        let table = Table::open(self.claim.folder().join(PROCESSES)).await?;
        let stall = self.launch.blobs.longest_stall();
        let deadline = self.launch.config.boot_timeout.saturating_add(stall);
        tokio::select! {
            biased;
            error = blobs.failure() => Err(error.into()),
            channel = resources.boot(&self.record.spec, request, stall, &mut self.launch.timeline) => Ok((channel?, table)),
            () = sleep(deadline) => {
                Err(Error::Boot(format!("the guest did not come up within {}", humantime::format_duration(deadline))))
            }
            () = self.host.cut(), if self.record.tethered => Err(Error::Boot("its caller went away".into())),
        }
    }

    /// Reports the sandbox as running, and waits for a reason to stop.
    async fn serve(
        &mut self,
        resources: &mut Resources,
        blobs: &Attachment,
        activity: &Activity,
        inbox: &mut mpsc::Receiver<Order>,
    ) -> Result<Ending> {
        let mut terminate = signal(SignalKind::terminate()).doing(|| "listen for signals")?;
        self.launch.timeline.end("root");
        let mut running = self.record.clone();
        running.status.start_phases = self.launch.timeline.phases();
        running.status.set_state(State::Running);
        running.status.start_time = Some(SystemTime::now().into());
        running.status.expire_time = from_now(running.spec.lifetime);
        self.update(running).await?;
        self.host.tell(&self.record.public()).await;

        let gently = Some(DEFAULT_GRACE);
        loop {
            let expiry =
                self.record.status.expire_time.and_then(|time| SystemTime::try_from(time).ok());
            let lifetime =
                expiry.map(|time| time.duration_since(SystemTime::now()).unwrap_or_default());
            let idle_timeout = duration(self.record.spec.idle_timeout);
            return Ok(tokio::select! {
                biased;
                error = blobs.failure() => Ending::new(Kind::StoreFailed, describe(&error), None),
                why = resources.vm.failure() => Ending::new(Kind::Crashed, why?, None),
                () = self.host.cut(), if self.record.tethered => Ending::new(Kind::Requested, "its caller went away", None),
                _ = terminate.recv() => Ending::new(Kind::Requested, "its supervisor got SIGTERM", gently),
                () = when(lifetime.map(sleep)) => Ending::new(Kind::Expired, "its lifetime ended", gently),
                () = when(idle_timeout.map(|span| activity.idle_for(span))) => Ending::new(Kind::Idle, "it was idle", gently),
                Some(order) = inbox.recv() => match order {
                    Order::Stop { grace, drained: true } => Ending::new(Kind::Drained, "its host was drained", grace),
                    Order::Stop { grace, .. } => Ending::new(Kind::Requested, "it was asked to stop", grace),
                    Order::Extend(request, reply) => {
                        // A caller that has gone needs no answer.
                        drop(reply.send(self.extend(&request).await));
                        continue;
                    }
                },
            });
        }
    }

    async fn extend(&mut self, request: &ExtendSandboxRequest) -> Result<Sandbox> {
        let mut record = self.record.clone();
        record.status.expire_time = from_now(request.lifetime).or(record.status.expire_time);
        record.spec.idle_timeout = request.idle_timeout.or(record.spec.idle_timeout);
        self.update(record).await.map(|()| self.record.public())
    }

    /// Has the guest end its commands and flush its upper, unless a kill is ordered meanwhile.
    async fn shut_down(
        &mut self,
        mut agent: Agent,
        grace: Duration,
        inbox: &mut mpsc::Receiver<Order>,
    ) -> Result<()> {
        self.record.status.set_state(State::Stopping);
        // A full disk must not keep the guest from flushing.
        if let Err(error) = self.claim.save(&self.record).await {
            tracing::warn!(?error);
        }
        let request = ShutdownRequest {
            signal: self.launch.commands.stop_signal,
            grace: grace.try_into().ok(),
        };
        let kill_ordered = async {
            while !matches!(inbox.recv().await, None | Some(Order::Stop { grace: None, .. })) {}
        };
        tokio::select! {
            answer = timeout(grace.saturating_add(FLUSH_TIMEOUT), agent.shutdown(request)) => {
                answer.doing(|| "shut the guest down")?.map(drop).map_err(Error::guest)
            }
            () = kill_ordered => Ok(()),
            () = self.host.cut(), if self.record.tethered => Ok(()),
        }
    }

    /// Nothing changes unless it is saved.
    async fn update(&mut self, record: Record) -> Result<()> {
        self.claim.save(&record).await?;
        self.record = record;
        Ok(())
    }
}

fn from_now(span: Option<prost_types::Duration>) -> Option<prost_types::Timestamp> {
    SystemTime::now().checked_add(duration(span)?).map(Into::into)
}

async fn when(event: Option<impl Future<Output = ()>>) {
    match event {
        Some(event) => event.await,
        None => pending().await,
    }
}

//! Starts commands in the guest, and moves their output into their logs.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use lamina_proto::{
    Reason,
    inner::v1::SpawnRequest,
    v1::{Command, Exit, Process, ProcessEvent, output::Stream, process_event::Event},
};
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::Streaming;

use super::{Agent, Launch, activity::Activity};
use crate::{
    error::{Error, Result, tidy},
    process::{CommandDefaults, Log, Table},
    task::uncancelled,
};

/// Each running command costs the host a descriptor, a log and a stream's window.
const MAX_RUNNING: usize = 1024;

/// How long the last output of commands that a shutdown has ended may take to arrive.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Commands {
    pub table: Table,
    agent: Agent,
    defaults: CommandDefaults,
    log_bytes: u64,
    activity: Activity,
    running: TaskTracker,
    abandoned: CancellationToken,
}

impl Commands {
    pub fn new(launch: &Launch, agent: Agent, table: Table, activity: Activity) -> Self {
        let (defaults, log_bytes) = (launch.commands.clone(), launch.config.log_size.as_u64());
        Self {
            table,
            agent,
            defaults,
            log_bytes,
            activity,
            running: TaskTracker::new(),
            abandoned: CancellationToken::new(),
        }
    }

    /// Starts `command`, and gives its log to `before_output` while that is still empty.
    pub async fn start<T: Send + 'static>(
        self: Arc<Self>,
        command: Option<Command>,
        before_output: impl FnOnce(Arc<Log>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let command = self.defaults.apply(command.unwrap_or_default())?;
        if self.running.len() >= MAX_RUNNING {
            return Err(Error::Overloaded(format!(
                "the sandbox runs {MAX_RUNNING} commands already"
            )));
        }
        let held = (self.running.token(), self.activity.begin());
        uncancelled(async move {
            let (id, args, terminal) =
                (self.table.next_id(), command.args.clone(), command.terminal.is_some());
            let start_time = Some(SystemTime::now().into());
            let process = Process { id, args, terminal, start_time, ..Process::default() };
            // First, so that a command that cannot be recorded does not run.
            let log = self.table.create(process, self.log_bytes).await?;
            let (pid, events) = match self.spawn(id, command).await {
                Ok(spawned) => spawned,
                Err(error) => {
                    tidy(self.table.remove(id).await);
                    return Err(error);
                }
            };
            self.table.add(&log, pid);
            let result = before_output(log.clone());
            tokio::spawn(async move {
                let exit = self.abandoned.run_until_cancelled(record(&log, events)).await;
                let exit =
                    exit.and_then(|exit| exit.inspect_err(|error| tracing::info!(%error, id)).ok());
                if let Err(error) = self.table.finish(&log, exit.unwrap_or(Table::STOPPED)).await {
                    tracing::warn!(?error, id, "cannot record an exit");
                }
                drop(held);
            });
            result
        })
        .await
    }

    async fn spawn(&self, id: u64, command: Command) -> Result<(u32, Streaming<ProcessEvent>)> {
        let request = SpawnRequest { process_id: id, command: Some(command) };
        let mut events =
            self.agent.clone().spawn(request).await.map_err(Error::guest)?.into_inner();
        match next(&mut events).await? {
            Event::Process(process) => Ok((process.pid, events)),
            _ => Err(broken()),
        }
    }

    /// Waits, though not for a stalled reader, until the commands' logs are complete.
    pub async fn drain(&self) {
        self.running.close();
        if timeout(DRAIN_TIMEOUT, self.running.wait()).await.is_err() {
            tracing::info!("some output was still unread at the stop");
        }
    }

    /// Records that the VM went down under the commands that are left.
    pub async fn abandon(&self) {
        self.abandoned.cancel();
        self.drain().await;
    }
}

async fn record(log: &Log, mut events: Streaming<ProcessEvent>) -> Result<Exit> {
    loop {
        match next(&mut events).await? {
            Event::Output(output) if output.stream() != Stream::Unspecified => {
                log.append(output.stream(), output.data).await
            }
            Event::Exit(exit) if exit.status.is_some() => return Ok(exit),
            _ => return Err(broken()),
        }
    }
}

async fn next(events: &mut Streaming<ProcessEvent>) -> Result<Event> {
    events.message().await.map_err(Error::guest)?.and_then(|event| event.event).ok_or_else(broken)
}

fn broken() -> Error {
    Error::Reported(Reason::GuestFailed, "the guest broke the protocol".into())
}

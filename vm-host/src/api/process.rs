//! `ProcessService`.

use bytes::Bytes;
use futures::StreamExt;
use lamina_blobstore::Tenant;
use lamina_proto::{
    MAX_DATA_BYTES, Reason,
    inner::v1::{WriteStdinRequest, supervisor_service_client::SupervisorServiceClient},
    v1::{
        self, exec_request::Part, process_event::Event, process_service_server::ProcessService,
        sandbox::State,
    },
};
use lamina_service::access::Caller;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Streaming, transport::Channel};

use super::{Api, Replies, Reply, first, forward, forward_all};
use crate::{
    error::{Context, Error, Result},
    process::{Reader, Table, events},
    state::PROCESSES,
    supervisor::Agent,
};

type Supervisor = SupervisorServiceClient<Channel>;

/// Where a sandbox's commands can be looked up.
enum Logs {
    Live(Supervisor),
    Stored(Table),
}

impl Api {
    async fn logs(&self, tenant: &Tenant, sandbox: &str) -> Result<Logs> {
        let record = self.0.booted(tenant, sandbox).await?;
        Ok(match record.state() {
            State::Stopped => Logs::Stored(
                Table::open(self.0.sandboxes.folder(&record.id).join(PROCESSES)).await?,
            ),
            _ => Logs::Live(Supervisor::new(self.0.connect(&record))),
        })
    }

    /// The agent, once it is known that the command exists. The agent forgets those that have ended.
    async fn agent_of(&self, tenant: &Tenant, sandbox: &str, process_id: u64) -> Result<Agent> {
        let channel = self.0.connect_running(tenant, sandbox).await?;
        let request = v1::GetProcessRequest { process_id, ..Default::default() };
        Supervisor::new(channel.clone()).get_process(request).await.map_err(Error::guest)?;
        Ok(Agent::new(channel))
    }
}

#[tonic::async_trait]
impl ProcessService for Api {
    type ExecStream = Replies<v1::ProcessEvent>;
    type ReadLogsStream = Replies<v1::ProcessEvent>;

    async fn exec(&self, request: Request<Streaming<v1::ExecRequest>>) -> Reply<Self::ExecStream> {
        let (caller, mut input) = Caller::of(request)?;
        let head = first(&mut input).await?;
        let (Some(Part::Start(v1::StartProcessRequest { sandbox, .. }))
        | Some(Part::Attach(v1::exec_request::Attach { sandbox, .. }))) = &head.part
        else {
            return Err(Error::Invalid("the call must begin with start or attach".into()).into());
        };
        let tenant = caller.about(sandbox);
        if let Some(Part::Attach(attach)) = &head.part
            && let Logs::Stored(table) = self.logs(tenant, sandbox).await?
        {
            let log = table.get(attach.process_id).await?;
            return Ok(Response::new(events(log, attach.offset, Reader::Snapshot)?));
        }
        let (core, record) = (self.0.clone(), self.0.running(tenant, sandbox).await?);
        let channel = core.connect(&record);
        let mut events = match Supervisor::new(channel.clone()).exec(head).await {
            Err(status) => return Err(core.explain(&record, Error::guest(status)).await.into()),
            opened => forward_all(opened)?.into_inner(),
        };
        let opening = events.next().await.transpose()?.unwrap_or_default();
        let process_id =
            if let Some(Event::Process(process)) = &opening.event { process.id } else { 0 };

        // Input has a task of its own, so that it flows while the caller is not reading.
        let mut feeding =
            AbortOnDropHandle::new(tokio::spawn(feed(input, Agent::new(channel), process_id)));
        let events = async_stream::try_stream! {
            yield opening;
            let mut fed = false;
            loop {
                let next = tokio::select! {
                    event = events.next() => event.transpose(),
                    result = &mut feeding, if !fed => {
                        fed = true;
                        match result.doing(|| "feed a command").flatten() {
                            Ok(()) => continue,
                            Err(error) => Err(error.into()),
                        }
                    }
                };
                let Some(event) = next? else { break };
                if let Some(Event::Exit(v1::Exit { sandbox_stopped: true, .. })) = event.event {
                    // So that the caller who asks next is told why.
                    core.stop_cause(&record).await;
                }
                yield event;
            }
        };
        Ok(Response::new(events.boxed()))
    }

    async fn start_process(&self, request: Request<v1::StartProcessRequest>) -> Reply<v1::Process> {
        let (caller, request) = Caller::of(request)?;
        let mut supervisor = Supervisor::new(
            self.0.connect_running(caller.about(&request.sandbox), &request.sandbox).await?,
        );
        forward(supervisor.start_process(request).await)
    }

    async fn get_process(&self, request: Request<v1::GetProcessRequest>) -> Reply<v1::Process> {
        let (caller, request) = Caller::of(request)?;
        match self.logs(caller.about(&request.sandbox), &request.sandbox).await? {
            Logs::Live(mut supervisor) => forward(supervisor.get_process(request).await),
            Logs::Stored(table) => {
                Ok(Response::new(table.get(request.process_id).await?.process()))
            }
        }
    }

    async fn list_processes(
        &self,
        request: Request<v1::ListProcessesRequest>,
    ) -> Reply<v1::ListProcessesResponse> {
        let (caller, request) = Caller::of(request)?;
        match self.logs(caller.about(&request.sandbox), &request.sandbox).await? {
            Logs::Live(mut supervisor) => forward(supervisor.list_processes(request).await),
            Logs::Stored(table) => Ok(Response::new(table.list(&request).await?)),
        }
    }

    async fn read_logs(
        &self,
        request: Request<v1::ReadLogsRequest>,
    ) -> Reply<Self::ReadLogsStream> {
        let (caller, request) = Caller::of(request)?;
        match self.logs(caller.about(&request.sandbox), &request.sandbox).await? {
            Logs::Live(mut supervisor) => forward_all(supervisor.read_logs(request).await),
            Logs::Stored(table) => Ok(Response::new(table.read_logs(&request).await?)),
        }
    }

    async fn signal_process(&self, request: Request<v1::SignalProcessRequest>) -> Reply<()> {
        let (caller, request) = Caller::of(request)?;
        let mut agent = self
            .agent_of(caller.about(&request.sandbox), &request.sandbox, request.process_id)
            .await?;
        forward(agent.signal_process(request).await)
    }

    async fn resize_terminal(&self, request: Request<v1::ResizeTerminalRequest>) -> Reply<()> {
        let (caller, request) = Caller::of(request)?;
        let mut agent = self
            .agent_of(caller.about(&request.sandbox), &request.sandbox, request.process_id)
            .await?;
        forward(agent.resize_terminal(request).await)
    }
}

/// Passes input on, a piece at a time. It is no error if the command or its sandbox has ended, or
/// the command has closed its input: the events say what became of it.
async fn feed(
    mut input: Streaming<v1::ExecRequest>,
    mut agent: Agent,
    process_id: u64,
) -> Result<()> {
    let unreadable = |status: tonic::Status| {
        Error::Invalid(format!("cannot read the input: {}", status.message()))
    };
    while let Some(request) = input.message().await.map_err(unreadable)? {
        let (mut data, close) = match request.part {
            Some(Part::Stdin(data)) => (data, false),
            Some(Part::CloseStdin(close)) => (Bytes::new(), close),
            _ => return Err(Error::Invalid("only input may follow start or attach".into())),
        };
        loop {
            let piece = data.split_to(data.len().min(MAX_DATA_BYTES));
            match agent
                .write_stdin(WriteStdinRequest { process_id, data: piece, close })
                .await
                .map_err(Error::guest)
            {
                Err(error) if error.reason() == Reason::InvalidRequest && !close => {
                    return Err(error);
                }
                Err(error) if error.reason() == Reason::GuestExhausted => return Err(error),
                Err(error) => {
                    tracing::debug!(%error, process_id, "input is dropped");
                    break;
                }
                Ok(_) if data.is_empty() => break,
                Ok(_) => {}
            }
        }
    }
    Ok(())
}

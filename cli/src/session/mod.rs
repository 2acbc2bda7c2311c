//! Connects this process's streams, terminal and signals to a command in a sandbox.

mod signals;
pub mod stdio;
pub mod terminal;

use std::{convert::Infallible, future, io::ErrorKind, time::Duration};

use anyhow::{Context, Result, bail};
use lamina_proto::{
    Reason,
    v1::{
        Command, ExecRequest, Exit, Gap, Process, ProcessEvent, ResizeTerminalRequest,
        SignalProcessRequest, StartProcessRequest, StopCause,
        exec_request::{Attach, Part},
        exit,
        process_event::Event,
        stop_cause::Kind,
    },
};
use rustix::process::Signal;
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::Streaming;

pub use self::signals::Signals;
use self::terminal::RawMode;
use crate::{
    client::Client,
    failure::{self, Interrupted},
    output::{notice, words},
};

/// How long a guest gets to take a signal, so that a hung one cannot hold the CLI.
const SIGNAL_DEADLINE: Duration = Duration::from_secs(10);

struct Session<'a> {
    client: &'a Client,
    sandbox: &'a str,
    process: Process,
    /// Present when standard input is passed on.
    requests: Option<mpsc::Sender<Part>>,
}

/// Starts `command` and stays with it until it ends.
pub async fn exec(
    client: &Client,
    sandbox: &str,
    command: Command,
    signals: &mut Signals,
) -> Result<Exit> {
    let stdin = command.stdin;
    let start =
        Part::Start(StartProcessRequest { sandbox: sandbox.to_owned(), command: Some(command) });
    let (session, events) = signals.interrupt(Session::open(client, sandbox, start, stdin)).await?;
    session.relay(events, signals).await
}

/// Joins a command and stays with it until it ends.
pub async fn attach(
    client: &Client,
    target: Attach,
    stdin: bool,
    signals: &mut Signals,
) -> Result<Exit> {
    let sandbox = target.sandbox.clone();
    let (session, events) =
        signals.interrupt(Session::open(client, &sandbox, Part::Attach(target), stdin)).await?;
    session.relay(events, signals).await
}

impl<'a> Session<'a> {
    async fn open(
        client: &'a Client,
        sandbox: &'a str,
        first: Part,
        stdin: bool,
    ) -> Result<(Self, Streaming<ProcessEvent>)> {
        let (requests, rest) = mpsc::channel(1);
        let parts = tokio_stream::once(first).chain(ReceiverStream::new(rest));
        let mut events = client
            .processes()
            .exec(parts.map(|part| ExecRequest { part: Some(part) }))
            .await?
            .into_inner();
        let Some(Event::Process(process)) = events.message().await?.and_then(|event| event.event)
        else {
            bail!("the server did not say which command it runs");
        };
        Ok((Self { client, sandbox, process, requests: stdin.then_some(requests) }, events))
    }

    async fn relay(self, events: Streaming<ProcessEvent>, signals: &mut Signals) -> Result<Exit> {
        let wants_keys = self.process.terminal && self.requests.is_some();
        let _raw =
            if wants_keys { RawMode::enter().context("cannot set the terminal up")? } else { None };
        tokio::select! {
            exit = self.relay_output(events) => exit,
            Err(error) = self.relay_input() => Err(error),
            Err(error) = self.relay_signals(signals) => Err(error),
        }
    }

    async fn relay_output(&self, mut events: Streaming<ProcessEvent>) -> Result<Exit> {
        while let Some(ProcessEvent { event }) = events.message().await? {
            match event {
                Some(Event::Output(output)) => match stdio::replay(output).await {
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                        return Err(self.abandon(Signal::PIPE).await);
                    }
                    written => written.context("cannot write the command's output")?,
                },
                Some(Event::Gap(gap)) => report_gap(gap),
                Some(Event::Exit(exit)) => return Ok(exit),
                Some(Event::Process(_)) | None => {}
            }
        }
        bail!("the server did not say how the command ended")
    }

    async fn relay_input(&self) -> Result<Infallible> {
        if let Some(requests) = &self.requests {
            let data = ReceiverStream::new(stdio::input()).map(|data| data.map(Part::Stdin));
            let mut parts = data.chain(tokio_stream::once(Ok(Part::CloseStdin(true))));
            while let Some(part) = parts.next().await {
                if requests.send(part.context("cannot read standard input")?).await.is_err() {
                    break;
                }
            }
        }
        future::pending().await
    }

    /// Passes signals on. A second request to end gives up on a command that ignored the first.
    async fn relay_signals(&self, signals: &mut Signals) -> Result<Infallible> {
        let mut asked_to_end = false;
        // The window may have changed since the command's size was chosen.
        self.resize().await;
        loop {
            match signals.next().await {
                Signal::WINCH => self.resize().await,
                signal @ (Signal::INT | Signal::TERM) if asked_to_end => {
                    return Err(self.abandon(signal).await);
                }
                signal => {
                    asked_to_end |= matches!(signal, Signal::INT | Signal::TERM);
                    // A terminal sends these two to the whole job, and shells count on that.
                    self.signal(signal, matches!(signal, Signal::INT | Signal::QUIT)).await;
                }
            }
        }
    }

    async fn abandon(&self, cause: Signal) -> anyhow::Error {
        self.signal(if cause == Signal::PIPE { cause } else { Signal::KILL }, true).await;
        Interrupted(cause).into()
    }

    async fn signal(&self, signal: Signal, tree: bool) {
        let (sandbox, process_id) = (self.sandbox.to_owned(), self.process.id);
        let request = SignalProcessRequest {
            sandbox,
            process_id,
            signal: signal.as_raw().unsigned_abs(),
            tree,
        };
        control("signal the command", self.client.processes().signal_process(request)).await;
    }

    async fn resize(&self) {
        if let Some(size) = terminal::size().filter(|_| self.process.terminal) {
            let request = ResizeTerminalRequest {
                sandbox: self.sandbox.to_owned(),
                process_id: self.process.id,
                size: Some(size),
            };
            control("resize the terminal", self.client.processes().resize_terminal(request)).await;
        }
    }
}

/// Makes a call whose failure is worth a word, but not the command's output and status.
async fn control<T>(purpose: &str, call: impl Future<Output = tonic::Result<T>>) {
    match timeout(SIGNAL_DEADLINE, call).await {
        Ok(Ok(_)) => {}
        Ok(Err(status))
            if matches!(
                Reason::of(&status),
                Some(Reason::ProcessExited | Reason::SandboxNotRunning)
            ) => {}
        Ok(Err(status)) => notice(&format!("cannot {purpose}: {}", status.message())),
        Err(_) => notice(&format!("cannot {purpose}: the sandbox does not answer")),
    }
}

pub fn report_gap(gap: Gap) {
    notice(&format!(
        "the log no longer holds {} of output from offset {}",
        words::size(gap.size_bytes),
        gap.offset
    ));
}

/// Says why the command was killed, if it was, and gives the status that a shell would.
pub fn conclude(exit: Exit, stop: Option<StopCause>) -> u8 {
    if exit.timed_out {
        notice("the command timed out");
    }
    if exit.out_of_memory {
        notice(
            "the guest ran out of memory and killed a process of the command; -m gives a sandbox more",
        );
    }
    if exit.sandbox_stopped {
        let cause = stop
            .as_ref()
            .map(|stop| format!(": {}\n{}", stop.message, stop.console_tail))
            .unwrap_or_default();
        notice(&format!("the sandbox stopped under the command{cause}"));
    }
    if stop.is_some_and(|stop| stop.kind() == Kind::StoreFailed) {
        return failure::NOT_RUN;
    }
    let status = match exit.status {
        Some(exit::Status::Code(code)) => Some(code),
        Some(exit::Status::Signal(signal)) => signal.checked_add(128),
        None => None,
    };
    status.and_then(|status| status.try_into().ok()).unwrap_or(failure::NOT_RUN)
}

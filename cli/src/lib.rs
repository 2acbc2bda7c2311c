//! What `lamina serve`, `lamina-builder` and `lamina-host` share: running, and draining at the end.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use lamina_blobstore::Location;
use lamina_service::{Listener, Services};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Deserialize;
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    time::sleep,
};

/// How long calls get to end once a service is told to stop, unless its settings say otherwise.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings that every service has, beside those of its listener and its library.
#[derive(Deserialize)]
pub struct Common {
    /// Where records and chunks are kept.
    pub store: Location,
    /// How long calls get to end after SIGTERM.
    #[serde(default = "drain_timeout", with = "humantime_serde")]
    pub drain_timeout: Duration,
}

fn drain_timeout() -> Duration {
    DRAIN_TIMEOUT
}

/// Serves until SIGTERM or SIGINT, and then until the calls end, `drain` passes or a second comes.
pub async fn serve(listener: Listener, services: Services, drain: Duration) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let (stop_accepting, stopped_accepting) = oneshot::channel::<()>();
    let patience = async {
        told_to_stop().await;
        tracing::info!("draining");
        drop(stop_accepting);
        tokio::select! { () = sleep(drain) => {}, () = told_to_stop() => {} }
    };
    tracing::info!("listening on {}", listener.address());
    tokio::select! {
        served = lamina_service::serve(listener, services, async { _ = stopped_accepting.await }) => served?,
        () = patience => tracing::warn!("ending the calls that are still open"),
    }
    Ok(())
}

/// Runs `work` to its end, and does not wait for tasks that it leaves behind.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // Each call, and each layer of a starting sandbox, takes a descriptor.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let runtime = Runtime::new().context("cannot start the async runtime")?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// The `main` of a service.
pub fn run_service(service: impl Future<Output = Result<()>>) -> ExitCode {
    lamina_service::logging::init_service();
    let Err(error) = block_on(service) else { return ExitCode::SUCCESS };
    eprintln!("error: {}", lamina_proto::describe(error.as_ref()));
    ExitCode::FAILURE
}

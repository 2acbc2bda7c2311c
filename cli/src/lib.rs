//! What `lamina serve`, `lamina-builder` and `lamina-host` share: settings, listening and draining.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, ensure};
use lamina_blobstore::Location;
use lamina_service::{Address, Listener, Services};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    time::sleep,
};

/// How long calls get to end once a service is told to stop, unless its settings say otherwise.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings that every service has, around those of its library.
#[derive(Deserialize)]
pub struct Settings {
    listen: Address,
    #[serde(default)]
    insecure: bool,
    /// Where records and chunks are kept.
    pub store: Location,
    /// How long calls get to end after SIGTERM.
    #[serde(default = "drain_timeout", with = "humantime_serde")]
    pub drain_timeout: Duration,
    /// Kept as a table because serde cannot refuse the unknown keys of a flattened struct.
    #[serde(flatten)]
    library: toml::Table,
}

fn drain_timeout() -> Duration {
    DRAIN_TIMEOUT
}

impl Settings {
    /// The keys that are left for the service's library.
    pub fn library<T: DeserializeOwned>(&self) -> Result<T> {
        from_table(self.library.clone())
    }

    /// Binds the address, unless that would open the service to a network by accident.
    pub async fn listen(&self) -> Result<Listener> {
        ensure!(
            self.insecure || matches!(self.listen, Address::Unix(_)),
            "{} would serve whoever can reach it, with no TLS or authentication; \
             listen on a Unix socket, or set `insecure = true`",
            self.listen
        );
        Ok(Listener::bind(&self.listen).await?)
    }
}

/// Reads a library's configuration, and names the key that is wrong.
pub fn from_table<T: DeserializeOwned>(table: toml::Table) -> Result<T> {
    let parsed = table
        .try_into()
        .map_err(|error| anyhow::Error::msg(error.to_string().trim_end().replace('\n', " ")));
    parsed.context("in the settings")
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
    let runtime = Runtime::new().context("cannot start the async runtime")?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// The `main` of a service.
pub fn run_service(service: impl Future<Output = Result<()>>) -> ExitCode {
    lamina_service::logging::init("info");
    let Err(error) = block_on(service) else { return ExitCode::SUCCESS };
    eprintln!("error: {}", lamina_proto::describe(error.as_ref()));
    ExitCode::FAILURE
}

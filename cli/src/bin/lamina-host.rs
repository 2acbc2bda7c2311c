//! The host as a service of its own.

use std::{
    path::{self, PathBuf},
    process::ExitCode,
};

use anyhow::ensure;
use clap::Parser;
use lamina_blobstore::Store;
use lamina_host::Host;
use lamina_service::Address;
use serde::Deserialize;

/// Runs this machine's sandboxes, and serves the lamina.v1 API
#[derive(Parser)]
#[command(name = "lamina-host", version)]
struct Args {
    /// A TOML file of settings; LAMINA_HOST_KEY overrides its `key`
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Settings {
    builder: Address,
    home: PathBuf,
    kernel: Option<PathBuf>,
    #[serde(flatten)]
    service: lamina::Settings,
}

fn main() -> ExitCode {
    lamina_host::run_if_helper();
    let args = Args::parse();
    lamina::run_service(async {
        let Settings { builder, home, kernel, service } =
            lamina_service::config::load(args.config.as_deref(), "LAMINA_HOST")?;
        let config = service.library()?;
        let kernel = path::absolute(kernel.map_or_else(lamina_kernel::find, Ok)?)?;
        ensure!(kernel.is_file(), "the guest kernel {} is not a file", kernel.display());
        let store = Store::open(&service.store).await?;
        let host = Host::open(
            &path::absolute(home)?,
            config,
            kernel,
            store,
            lamina_service::connect(&builder),
        )
        .await?;
        lamina::serve(service.listen().await?, host.services(), service.drain_timeout).await
    })
}

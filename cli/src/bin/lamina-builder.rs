//! The builder as a service of its own.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use lamina::Common;
use lamina_blobstore::Store;
use lamina_builder::Builder;
use lamina_service::{Listener, config::Settings};

/// Converts OCI images into the store, for hosts that ask
#[derive(Parser)]
#[command(name = "lamina-builder", version)]
struct Args {
    /// A TOML file of settings; LAMINA_BUILDER_KEY overrides its `key`
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    lamina::run_service(async {
        let mut settings = Settings::load(args.config.as_deref(), "LAMINA_BUILDER")?;
        let (listen, common) = (settings.take()?, settings.take::<Common>()?);
        let builder = Builder::new(settings.finish()?, Store::open(&common.store).await?)?;
        lamina::serve(Listener::bind(listen).await?, builder.services(), common.drain_timeout).await
    })
}

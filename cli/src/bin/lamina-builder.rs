//! The builder as a service of its own.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use lamina::Settings;
use lamina_blobstore::Store;
use lamina_builder::Builder;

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
        let settings: Settings =
            lamina_service::config::load(args.config.as_deref(), "LAMINA_BUILDER")?;
        let config = settings.library()?;
        let listener = settings.listen().await?;
        let builder = Builder::new(config, Store::open(&settings.store).await?)?;
        lamina::serve(listener, builder.services(), settings.drain_timeout).await
    })
}

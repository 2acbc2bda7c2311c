//! The commands, one module each.

mod cache;
mod convert;
mod doctor;
mod image;
mod run;
mod sandbox;
mod serve;
mod setup;
mod store;

use anyhow::Result;
use clap::Parser;
use futures::{StreamExt, stream};
use lamina::block_on;

use crate::{client::Client, failure};

const ENVIRONMENT: &str = "\
Environment:
  LAMINA_SERVER  The service to use: unix:PATH or https://HOST:PORT [default: the embedded one]
  LAMINA_TOKEN_FILE, LAMINA_CERT_FILE, LAMINA_KEY_FILE, LAMINA_CA_FILE
                 Who you are to that service, and the CA of its certificate
  LAMINA_TENANT  The tenant that an admin acts for
  LAMINA_HOME    Sandboxes, the cache and the default store [default: ~/.local/share/lamina]
  LAMINA_STORE   Another store: a folder or s3://BUCKET/PREFIX
  LAMINA_KERNEL  Another guest kernel than the one that `lamina setup` builds
  LAMINA_LOG     What to log, such as debug";

/// Starts microVM sandboxes from any OCI image
#[derive(Parser)]
#[command(name = "lamina", version, after_help = ENVIRONMENT)]
pub enum Cli {
    /// Run a command in a new sandbox, and delete it afterwards
    Run(Box<run::Args>),
    /// Create, use and remove sandboxes
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Pull, list, push and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// List, evict and check the host's copies of blobs
    #[command(subcommand)]
    Cache(cache::Command),
    /// Collect the store's garbage, or check it for damage
    #[command(subcommand)]
    Store(store::Command),
    /// Convert one layer to an EROFS image
    Convert(convert::Args),
    /// Serve the API on LAMINA_HOME/lamina.sock
    Serve,
    /// Build the guest kernel if it is missing
    Setup(setup::Args),
    /// Say what this machine can do
    Doctor,
}

impl Cli {
    /// Gives the exit status.
    pub fn run(self) -> Result<u8> {
        match self {
            Self::Serve => lamina_service::logging::init_service(),
            _ => lamina_service::logging::init("off"),
        }
        match self {
            Self::Run(args) => block_on(Client::with(async |client| args.run(client).await)),
            Self::Sandbox(command) => {
                block_on(Client::with(async |client| command.run(client).await))
            }
            Self::Image(command) => {
                block_on(Client::with(async |client| command.run(client).await))
            }
            Self::Cache(command) => {
                block_on(Client::with(async |client| command.run(client).await))
            }
            Self::Store(command) => block_on(command.run()).map(|()| 0),
            Self::Convert(args) => args.run().map(|()| 0),
            Self::Serve => block_on(serve::run()).map(|()| 0),
            Self::Setup(args) => args.run().map(|()| 0),
            Self::Doctor => block_on(doctor::run()),
        }
    }
}

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Acts on every name even if some fail, and gives the exit status.
async fn for_each(
    client: &Client,
    names: Vec<String>,
    act: impl AsyncFn(String) -> Result<()>,
) -> u8 {
    const AT_ONCE: usize = 16;
    let results = stream::iter(names).map(|name| act(name)).buffered(AT_ONCE);
    let status = async |so_far, result: Result<()>| {
        result.map_or_else(
            |error| failure::report(&client.explain(error), failure::FAILED),
            |()| so_far,
        )
    };
    results.fold(0, status).await
}

#[cfg(test)]
#[test]
fn the_flags_do_not_clash() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}

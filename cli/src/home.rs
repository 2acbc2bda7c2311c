//! `LAMINA_HOME`, and the services that are embedded in the CLI to work on it.

use std::{
    env,
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use lamina_blobstore::{Location, Store};
use lamina_builder::Builder;
use lamina_host::Host;
use lamina_service::{Connection, config::Settings, serve_in_memory};
use toml::toml;

pub struct Home(PathBuf);

impl Home {
    pub fn locate() -> Result<Self> {
        let data =
            || variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        let path = variable("LAMINA_HOME").or_else(|| Some(data()?.join("lamina")));
        Ok(Self(path::absolute(path.context("there is no home folder; set LAMINA_HOME")?)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("lamina.sock")
    }

    /// Makes the folder if need be. It holds sandboxes' variables and logs, so it is private.
    pub fn create(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        made.with_context(|| format!("cannot make {}", self.0.display()))
    }

    pub fn store_location(&self) -> Result<Location> {
        let Some(named) = variable("LAMINA_STORE") else {
            return Ok(Location::Folder(self.0.join("store")));
        };
        named.to_str().context("LAMINA_STORE is not UTF-8")?.parse().context("in LAMINA_STORE")
    }

    pub async fn store(&self) -> Result<Store> {
        self.create()?;
        Ok(Store::open(&self.store_location()?).await?)
    }

    /// A host, with a builder of its own behind it.
    pub async fn host(&self) -> Result<Host> {
        // The caller is the operator here, and could do all of this without us.
        let host = self.settings("host.toml", "LAMINA_HOST")?.with_defaults(toml! {
            allow_emulation = true
            allow_published_ports = true
            allow_user_network = true
            shared_roots = ["/"]
            network.allow_private = true
            jail = { users = false, cgroups = false }
        });
        let builder = self.settings("builder.toml", "LAMINA_BUILDER")?.with_defaults(toml! {
            any_registry = true
            private_ranges = ["0.0.0.0/0", "::/0"]
            credential_grants = [{ tenants = ["*"], repositories = ["*"], push = true }]
            quota.stored = "unlimited"
            shared_quota.stored = "unlimited"
        });
        let (host, builder) = (host.finish()?, builder.finish()?);

        let store = self.store().await?;
        let copier = lamina_host::copier(&self.0, &host, &store);
        let builder = Builder::with_copier(builder, store.clone(), Some(copier))?;
        let builder = serve_in_memory(builder.services());
        let host = Host::open(
            &self.0,
            host,
            lamina_kernel::path()?,
            store,
            Connection::from(builder).into(),
        );
        Ok(host.await?)
    }

    pub fn settings(&self, name: &str, prefix: &str) -> Result<Settings> {
        let file = self.0.join(name);
        Ok(Settings::load(file.exists().then_some(&file), prefix)?)
    }
}

/// A variable that is set and not empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

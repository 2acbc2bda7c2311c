//! The parts of a host, put together.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use lamina_blobstore::Store;
use lamina_cache::Cache;
use lamina_proto::v1::builder_service_client::BuilderServiceClient;
use lamina_service::Services;
use tonic::transport::Channel;

use crate::{
    Config, api,
    error::{Context, Error},
    sandbox,
    state::{Changes, Sandboxes},
    task::blocking,
};

/// Runs sandboxes on this machine. They go on running when it is dropped.
pub struct Host(Arc<Core>);

/// What all of a host's calls share.
pub(crate) struct Core {
    pub config: Config,
    pub kernel: PathBuf,
    pub store: Store,
    pub cache: Cache,
    pub builder: BuilderServiceClient<Channel>,
    pub sandboxes: Sandboxes,
    pub changes: Changes,
}

/// A host's home cannot be used.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(#[from] Error);

impl Host {
    /// Opens `home`, with whatever sandboxes it holds. Neither the kernel, the store nor the builder
    /// is touched until a call needs it.
    pub async fn open(
        home: &Path,
        config: Config,
        kernel: PathBuf,
        store: Store,
        builder: Channel,
    ) -> Result<Self, OpenError> {
        let home = std::path::absolute(home).at("find", home)?;
        let cache = Cache::new(&home.join("cache"), store.clone(), config.cache.clone());
        let sandboxes = blocking(move || {
            let sandboxes = Sandboxes::open(&home.join("sandboxes"))?;
            sandboxes.sweep().map(|()| sandboxes)
        });
        let core = Arc::new(Core {
            config,
            kernel: std::path::absolute(&kernel).at("find", &kernel)?,
            store,
            cache,
            builder: BuilderServiceClient::new(builder),
            sandboxes: sandboxes.await?,
            changes: Changes::default(),
        });
        tokio::spawn(sandbox::renew_holds(Arc::downgrade(&core)));
        Ok(Self(core))
    }

    /// The host's part of `lamina.v1`.
    pub fn services(&self) -> Services {
        api::services(&self.0)
    }
}

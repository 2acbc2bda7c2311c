//! The parts of a host, put together.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use lamina_blobstore::Store;
use lamina_cache::Cache;
use lamina_service::{Connection, Services};

use crate::{
    Config,
    admission::Boots,
    api,
    builders::Builders,
    error::{Context, Error},
    image::KnownImages,
    state::{Changes, Sandboxes},
    task::blocking,
    upkeep,
};

/// Runs sandboxes on this machine. They go on running when it is dropped.
pub struct Host(Arc<Core>);

/// What all of a host's calls share.
pub(crate) struct Core {
    pub config: Config,
    pub kernel: PathBuf,
    pub store: Store,
    pub cache: Cache,
    pub builders: Builders,
    pub known_images: KnownImages,
    pub boots: Boots,
    pub sandboxes: Sandboxes,
    pub changes: Changes,
}

/// A host's home cannot be used.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct OpenError(#[from] Error);

impl Host {
    /// Opens `home`, with whatever sandboxes it holds. Neither the kernel, the store nor a builder
    /// is touched until a call needs it.
    pub async fn open(
        home: &Path,
        config: Config,
        kernel: PathBuf,
        store: Store,
        builders: Vec<Connection>,
    ) -> Result<Self, OpenError> {
        let home = std::path::absolute(home).at("find", home)?;
        let cache = Cache::new(&home.join("cache"), store.clone(), config.cache.clone());
        let known_images = KnownImages::new(&home.join("images"));
        let sandboxes = blocking(move || Sandboxes::open(&home.join("sandboxes")));
        let core = Arc::new(Core {
            boots: Boots::new(&config),
            config,
            kernel: std::path::absolute(&kernel).at("find", &kernel)?,
            store,
            cache,
            builders: Builders::new(builders),
            known_images,
            sandboxes: sandboxes.await?,
            changes: Changes::default(),
        });
        core.sweep().await?;
        upkeep::start(&core);
        Ok(Self(core))
    }

    /// The host's part of `lamina.v1`.
    pub fn services(&self) -> Services {
        api::services(&self.0)
    }
}

//! The stateless service that turns OCI images into EROFS blobs.
//!
//! A pull, an import and a commit differ only in where documents and layers come from. Each
//! converts the layers that the store lacks, merges their metadata, publishes the image's record,
//! and last points a name at it, so a failure at any step leaves no image half made.

mod commit;
mod config;
mod credentials;
mod error;
mod events;
mod export;
mod import;
mod job;
mod layer;
mod location;
pub mod oci;
mod permits;
mod pipe;
mod pull;
mod registry;
mod requester;
mod resolver;
mod service;
mod snapshot;
mod tag;

use std::sync::Arc;

use lamina_blobstore::{Copier, Quotas, Store, StoredImage};
use lamina_proto::{
    inner::v1::snapshot_store_service_server::SnapshotStoreServiceServer,
    v1::builder_service_server::BuilderServiceServer,
};
use lamina_service::Services;
use lamina_types::{ImageName, Tenant};

pub use crate::{
    config::{Config, ConfigError, CredentialGrant, Mirror, Quota, RegistryConfig},
    credentials::{CredentialsError, docker_credentials},
};
use crate::{
    error::Error, layer::Converter, permits::Permits, registry::Registries, resolver::Resolver,
    service::Service,
};

/// A builder, ready to be served.
pub struct Builder(Arc<Shared>);

/// What all calls share.
struct Shared {
    config: Arc<Config>,
    store: Store,
    registries: Registries,
    resolver: Resolver,
    converter: Converter,
    quotas: Arc<Quotas>,
    calls: Permits,
}

impl Builder {
    /// Does no I/O: CAs and credentials are read when a registry first needs them.
    pub fn new(config: Config, store: Store) -> Result<Self, ConfigError> {
        Self::with_copier(config, store, None)
    }

    /// The same, for one whose host is in this process and takes pulled layers as they are converted.
    pub fn with_copier(
        config: Config,
        store: Store,
        copier: Option<Copier>,
    ) -> Result<Self, ConfigError> {
        config.check()?;
        let config = Arc::new(config);
        let registries = Registries::new(config.clone());
        let converter = Converter::new(config.concurrent_layers, copier);
        let resolver = Resolver::new(store.clone());
        let limits = config.clone();
        let quotas = Arc::new(Quotas::new(move |scope| limits.stored_limit(scope)));
        let calls = Permits::new(config.max_calls.get().into(), config.max_tenant_calls().into());
        Ok(Self(Arc::new(Shared { config, store, registries, resolver, converter, quotas, calls })))
    }

    /// `lamina.v1.BuilderService`, and the service that stores hosts' snapshots.
    pub fn services(&self) -> Services {
        Services::default()
            .with(BuilderServiceServer::new(Service(self.0.clone())))
            .with(SnapshotStoreServiceServer::new(Service(self.0.clone())))
    }
}

impl Shared {
    async fn find_image(&self, tenant: &Tenant, name: &ImageName) -> Result<StoredImage, Error> {
        self.store.find_image(tenant, name).await?.ok_or_else(|| Error::NoImage(name.clone()))
    }
}

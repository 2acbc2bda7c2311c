//! Converts what the store lacks of a registry's image.

use std::sync::Arc;

use futures::TryStreamExt;
use lamina_blobstore::{ImageName, ImageRecord, LayerRecord, Scope, StoredImage, Tenant};
use lamina_proto::{
    describe,
    v1::{LayerSource, PullImageRequest, layer_progress::Phase},
};

use crate::{
    Shared,
    error::{Error, Result},
    events::Events,
    job::{self, Job},
    layer::Claim,
    oci::{self, Descriptor, Document, Platform, Role},
    registry::Source,
};

pub(crate) async fn image(
    shared: Arc<Shared>,
    tenant: Tenant,
    request: PullImageRequest,
    events: Events,
) -> Result<StoredImage> {
    let name: ImageName = request.name.parse()?;
    match Pull::new(&shared, &tenant, &request, events)? {
        Some(pull) => pull.run(|| pull.publish()).await,
        None => shared.find_image(&tenant, &name).await,
    }
}

/// The layers that [`image`] would convert, but for foreign ones.
pub(crate) async fn plan(
    shared: Arc<Shared>,
    tenant: Tenant,
    request: PullImageRequest,
) -> Result<Vec<LayerSource>> {
    match Pull::new(&shared, &tenant, &request, Events::default())? {
        Some(pull) => pull.run(|| pull.missing_layers()).await,
        None => Ok(Vec::new()),
    }
}

/// Converts one layer from the repository of the request's image.
pub(crate) async fn layer(
    shared: Arc<Shared>,
    tenant: Tenant,
    request: PullImageRequest,
    claim: Claim,
    events: Events,
) -> Result<()> {
    let pull = Pull::new(&shared, &tenant, &request, events)?;
    let pull = pull.ok_or_else(|| Error::Request("the image is not a registry's".into()))?;
    let descriptor = Descriptor::new("", claim.digest, claim.size);
    let attempt = || async {
        let job = pull.job().await?;
        let layer = pull.layer(&job, claim, &descriptor).await;
        job.end().await;
        layer.map(drop).map_err(|error| error.in_layer(claim.digest))
    };
    pull.run(attempt).await
}

async fn resolve(source: &Source, name: &ImageName, platform: &Platform) -> Result<oci::Image> {
    let bytes = source.manifest(&name.version()).await?;
    Role::Manifest.check_size(bytes.len() as u64)?;
    if let Some(digest) = name.digest() {
        Role::Manifest.check_digest(digest, &bytes)?;
    }
    oci::resolve(Document::parse(bytes)?, platform, |role, descriptor| async move {
        Ok::<_, Error>(match role {
            Role::Manifest => source.manifest(&descriptor.digest.to_string()).await?,
            Role::Config => source.small_blob(&descriptor).await?,
        })
    })
    .await
}

struct Pull {
    shared: Arc<Shared>,
    tenant: Tenant,
    events: Events,
    name: ImageName,
    platform: Platform,
    source: Source,
    is_trusted: bool,
}

impl Pull {
    /// A bare digest names no registry, so there is nothing to pull.
    fn new(
        shared: &Arc<Shared>,
        tenant: &Tenant,
        request: &PullImageRequest,
        events: Events,
    ) -> Result<Option<Self>> {
        let name: ImageName = request.name.parse()?;
        let platform = Platform::or_host(&request.platform)?;
        let Some((registry, repository)) = name.repository() else { return Ok(None) };
        let source = shared.registries.source(registry, repository, &request.credentials)?;
        let is_trusted = shared.config.registry(registry).is_some_and(|settings| settings.trusted)
            && !shared.config.unshared_tenants.contains(tenant);
        let (shared, tenant) = (shared.clone(), tenant.clone());
        Ok(Some(Self { shared, tenant, events, name, platform, source, is_trusted }))
    }

    async fn run<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let pulled = match attempt().await {
            Err(error) if error.is_bad_content() && self.source.drop_mirrors() => {
                tracing::warn!(error = describe(&error), "trying again without mirrors");
                attempt().await
            }
            pulled => pulled,
        };
        pulled.map_err(|error| error.about(format_args!("cannot pull {}", self.name)))
    }

    async fn job(&self) -> Result<Job> {
        Job::start(self.shared.clone(), self.tenant.clone(), self.events.clone()).await
    }

    async fn publish(&self) -> Result<StoredImage> {
        let image = resolve(&self.source, &self.name, &self.platform).await?;
        let job = self.job().await?;
        let stored = async {
            let record = self.record(&job, &image).await?;
            let origins = record.layers.iter().map(|entry| (entry.layer.digest, self.name.clone()));
            let origins = origins.collect();
            job.put_name(self.name.clone(), record, origins).await
        };
        let stored = stored.await;
        job.end().await;
        stored
    }

    async fn missing_layers(&self) -> Result<Vec<LayerSource>> {
        let image = resolve(&self.source, &self.name, &self.platform).await?;
        let job = self.job().await?;
        let publisher = &job.publisher;
        let layers = job::for_each_layer(&image, |claim, layer| async move {
            let scope = self.scope(layer).await?;
            Ok(layer.urls.is_empty() && claim.find(publisher, &scope).await?.is_none())
        });
        let layers = layers.await;
        job.end().await;
        Ok(layers?.into_iter().filter(|layer| layer.1).map(|(claim, _)| claim.source()).collect())
    }

    async fn record(&self, job: &Job, image: &oci::Image) -> Result<ImageRecord> {
        if let Some(record) = job.find_image(image).await? {
            for layer in &image.manifest.layers {
                job.events.progress(layer.digest, Phase::Convert, layer.size).finish(true);
            }
            return Ok(record);
        }
        let convert = |claim, descriptor| self.layer(job, claim, descriptor);
        let layers = job::for_each_layer(image, convert).await?;
        job.put_image(image, job::stack(image, &layers, Some(&self.name))).await
    }

    async fn layer(&self, job: &Job, claim: Claim, descriptor: &Descriptor) -> Result<LayerRecord> {
        let scope = self.scope(descriptor).await?;
        job.ensure_layer(&scope, claim, self.source.blob(descriptor).err_into()).await
    }

    async fn scope(&self, layer: &Descriptor) -> Result<Scope> {
        // A foreign layer is not the registry's to vouch for.
        if !self.is_trusted || !layer.urls.is_empty() {
            return Ok(self.tenant.clone().into());
        }
        // Anyone can write a digest into a manifest. This comes before any look in the shared
        // scope, so that not even an error tells what is there.
        self.source.confirm_access(layer.digest).await?;
        Ok(Scope::Shared)
    }
}

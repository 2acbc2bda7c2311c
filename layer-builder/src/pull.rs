//! Converts what the store lacks of a registry's image.

use std::sync::Arc;

use futures::TryStreamExt;
use lamina_blobstore::{ImageName, ImageRecord, LayerRecord, Scope, StoredImage, Tenant};
use lamina_proto::v1::{PullImageRequest, layer_progress::Phase};

use crate::{
    Shared,
    error::{Error, Result},
    events::Events,
    job::{self, Job},
    layer::Claim,
    oci::{self, Descriptor, Document, Platform, Role},
    registry::Source,
};

pub(crate) async fn pull(
    shared: Arc<Shared>,
    tenant: Tenant,
    request: PullImageRequest,
    events: Events,
) -> Result<StoredImage> {
    let name: ImageName = request.name.parse()?;
    let platform =
        if request.platform.is_empty() { Platform::host() } else { request.platform.parse()? };
    let Some((registry, repository)) = name.repository() else {
        return shared.find_image(&tenant, &name).await;
    };
    let source = shared.registries.source(registry, repository, &request.credentials)?;
    let is_trusted = shared.config.registry(registry).is_some_and(|settings| settings.trusted)
        && !shared.config.unshared_tenants.contains(&tenant);

    let attempt = || async {
        let image = resolve(&source, &name, &platform).await?;
        let job = Job::start(shared.clone(), tenant.clone(), events.clone()).await?;
        let stored = Pull { job: &job, source: &source, is_trusted }.publish(&name, &image).await;
        job.end().await;
        stored
    };
    let pulled = match attempt().await {
        Err(error) if error.is_bad_content() && source.drop_mirrors() => {
            tracing::warn!(error = lamina_proto::describe(&error), "trying again without mirrors");
            attempt().await
        }
        pulled => pulled,
    };
    pulled.map_err(|error| error.about(format_args!("cannot pull {name}")))
}

async fn resolve(source: &Source, name: &ImageName, platform: &Platform) -> Result<oci::Image> {
    let bytes = source.manifest(&version_of(name)).await?;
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

/// The name's tag or digest.
pub(crate) fn version_of(name: &ImageName) -> String {
    name.digest()
        .map_or_else(|| name.tag().unwrap_or_default().to_owned(), |digest| digest.to_string())
}

struct Pull<'a> {
    job: &'a Job,
    source: &'a Source,
    is_trusted: bool,
}

impl Pull<'_> {
    async fn publish(&self, name: &ImageName, image: &oci::Image) -> Result<StoredImage> {
        let record = self.record(name, image).await?;
        let origins =
            record.layers.iter().map(|entry| (entry.layer.digest, name.clone())).collect();
        self.job.put_name(name.clone(), record, origins).await
    }

    async fn record(&self, name: &ImageName, image: &oci::Image) -> Result<ImageRecord> {
        if let Some(record) = self.job.find_image(image).await? {
            for layer in &image.manifest.layers {
                self.job.events.progress(layer.digest, Phase::Convert, layer.size).finish(true);
            }
            return Ok(record);
        }
        let layers =
            job::for_each_layer(image, |claim, descriptor| self.layer(claim, descriptor)).await?;
        self.job.put_image(image, job::stack(image, &layers, Some(name))).await
    }

    async fn layer(&self, claim: Claim, descriptor: &Descriptor) -> Result<LayerRecord> {
        // A foreign layer is not the registry's to vouch for.
        let scope = if self.is_trusted && descriptor.urls.is_empty() {
            // Anyone can write a digest into a manifest. This comes before any look in the shared
            // scope, so that not even an error tells what is there.
            self.source.confirm_access(claim.digest).await?;
            Scope::Shared
        } else {
            self.job.own_scope()
        };
        self.job.ensure_layer(&scope, claim, self.source.blob(descriptor).err_into()).await
    }
}

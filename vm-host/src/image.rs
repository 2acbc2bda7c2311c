//! Finding an image in the store, by way of a builder if need be, and fetching its blobs.

use std::{collections::HashMap, time::SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use lamina_blobstore::{Blob, BlobId, Digest, ImageName, ImageRecord, StoredImage, Tenant};
use lamina_proto::v1::{
    Image, Layer, LayerProgress, PullImageRequest, PullPolicy, image_event::Event,
    layer_progress::Phase,
};

use crate::{
    error::{Error, Result},
    host::Core,
};

/// Each fetch is parallel in itself, so this only keeps small layers from waiting their turn.
const PARALLEL_FETCHES: usize = 4;

/// Is told how the work goes. It must not wait.
pub(crate) type Observer<'a> = &'a (dyn Fn(Event) + Sync);

impl Core {
    pub(crate) async fn find_image(
        &self,
        tenant: &Tenant,
        name: &ImageName,
    ) -> Result<StoredImage> {
        self.store
            .find_image(tenant, name)
            .await?
            .ok_or_else(|| Error::ImageNotFound(name.to_string()))
    }

    /// The image that `request` means, converted if its policy says so.
    pub(crate) async fn resolve_image(
        &self,
        tenant: &Tenant,
        request: PullImageRequest,
        observe: Observer<'_>,
    ) -> Result<StoredImage> {
        let name: ImageName = request.name.parse()?;
        let policy = PullPolicy::try_from(request.policy)
            .map_err(|_| Error::Invalid("unknown pull policy".into()))?;
        if policy != PullPolicy::Always {
            // A digest leaves no choice of platform.
            let fits = |image: &StoredImage| {
                name.repository().is_none() || runs_on(&image.record.platform, &request.platform)
            };
            match self.store.find_image(tenant, &name).await? {
                Some(image) if fits(&image) => return Ok(image),
                Some(image) if policy == PullPolicy::Never => {
                    let found = image.record.platform;
                    return Err(Error::ImageNotFound(format!(
                        "{name} for that platform, only for {found}"
                    )));
                }
                None if policy == PullPolicy::Never => {
                    return Err(Error::ImageNotFound(name.to_string()));
                }
                _ => {}
            }
        }

        let mut events =
            self.builder.clone().prepare_image(request).await.map_err(Error::builder)?.into_inner();
        while let Some(event) = events.message().await.map_err(Error::builder)? {
            match event.event {
                Some(Event::Image(image)) => {
                    return self.find_prepared(tenant, &name, image.digest.parse()?).await;
                }
                Some(event) => observe(event),
                None => {}
            }
        }
        Err(Error::builder(tonic::Status::aborted("it ended the call without an image")))
    }

    async fn find_prepared(
        &self,
        tenant: &Tenant,
        name: &ImageName,
        digest: Digest,
    ) -> Result<StoredImage> {
        // Another pull may have moved the name on already.
        let found = match self.store.find_image(tenant, name).await? {
            Some(image) if image.record.digest == digest => Some(image),
            _ => self.store.find_image(tenant, &digest.into()).await?,
        };
        let store = self.store.location();
        found.ok_or_else(|| {
            Error::Unsupported(format!(
                "the builder's image is not in {store}: do both use one store?"
            ))
        })
    }

    /// Makes all of an image's blobs whole in the cache.
    pub(crate) async fn fetch_image(
        &self,
        image: &ImageRecord,
        observe: Observer<'_>,
    ) -> Result<()> {
        let report = fetch_reporter(std::slice::from_ref(image), observe);
        let mut blobs: Vec<&Blob> = Vec::new();
        for blob in image.boot_blobs() {
            if !blobs.contains(&blob) {
                blobs.push(blob);
            }
        }
        let fetches: Vec<_> =
            blobs.into_iter().map(|blob| self.cache.fetch(blob, &report)).collect();
        Ok(stream::iter(fetches)
            .buffer_unordered(PARALLEL_FETCHES)
            .map_ok(drop)
            .try_collect()
            .await?)
    }
}

/// Tells of the cache's progress under the digests that callers know.
pub(crate) fn fetch_reporter<'a>(
    images: &[ImageRecord],
    observe: Observer<'a>,
) -> impl Fn(&Blob, lamina_cache::Progress) + Sync + use<'a> {
    let layers = images
        .iter()
        .flat_map(|image| &image.layers)
        .map(|entry| (entry.layer.blob.id, entry.layer.digest));
    let digests: HashMap<BlobId, Digest> =
        images.iter().map(|image| (image.merged.id, image.digest)).chain(layers).collect();
    move |blob, progress| {
        observe(Event::Progress(LayerProgress {
            digest: digests.get(&blob.id).map(ToString::to_string).unwrap_or_default(),
            phase: Phase::Fetch.into(),
            done_bytes: progress.done,
            total_bytes: progress.total,
            finished: progress.finished,
            reused: progress.reused,
        }));
    }
}

/// Whether an image for `platform` will do for a caller who asked for `wanted`, or for nothing.
fn runs_on(platform: &str, wanted: &str) -> bool {
    let wanted = if wanted.is_empty() { crate::machine::PLATFORM } else { wanted };
    platform
        .strip_prefix(wanted)
        .is_some_and(|variant| variant.is_empty() || variant.starts_with('/'))
}

pub(crate) fn describe(StoredImage { reference, record }: &StoredImage) -> Image {
    let layers = record.layers.iter().map(|entry| &entry.layer).map(|layer| Layer {
        digest: layer.digest.to_string(),
        size_bytes: layer.size,
        diff_id: layer.diff_id.to_string(),
        blob_id: layer.blob.id.to_string(),
        blob_size_bytes: layer.blob.size,
    });
    Image {
        name: reference
            .as_ref()
            .map_or_else(|| record.digest.to_string(), |reference| reference.name.to_string()),
        digest: record.digest.to_string(),
        platform: record.platform.clone(),
        layers: layers.collect(),
        config_json: String::from_utf8_lossy(&record.config).into(),
        update_time: reference.as_ref().map(|reference| SystemTime::into(reference.update_time)),
    }
}

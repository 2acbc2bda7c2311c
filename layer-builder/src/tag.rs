//! Another name for an image.

use lamina_blobstore::StoredImage;
use lamina_proto::v1::TagImageRequest;
use lamina_types::ImageName;

use crate::{
    error::{Error, Result},
    job::{Job, Naming},
};

pub(crate) async fn tag(job: &Job, request: &TagImageRequest) -> Result<StoredImage> {
    let (store, name) = (&job.shared.store, new_name(&request.new_name)?);
    let old = store.expand(&job.tenant, &request.name).await?;
    let older = store.named_images(&job.tenant, &old).await?.into_iter().nth(1);
    let newest = job.keep_image(&old).await?;
    let Some(older) = older else { return give(job, name, newest, Naming::Alone).await };
    // Between them the two replace all that the name had. It may be their own, so none is removed first.
    give(job, name.clone(), job.keep(&old, older).await?, Naming::Beside).await?;
    give(job, name, newest, Naming::Beside).await
}

async fn give(
    job: &Job,
    name: ImageName,
    image: StoredImage,
    naming: Naming,
) -> Result<StoredImage> {
    let StoredImage { reference, record } = image;
    let (digest, origins) = (record.digest, reference.map(|it| it.origins).unwrap_or_default());
    let tagged = job.put_name(name, record, origins, naming).await?;
    // It is nameless no more.
    job.shared.store.delete_ref(&job.tenant, &digest.into()).await?;
    Ok(tagged)
}

/// A name that a caller chooses.
pub(crate) fn new_name(text: &str) -> Result<ImageName> {
    let name: ImageName = text.parse()?;
    match name.tag() {
        Some(_) => Ok(name),
        None => {
            Err(Error::Request(format!("a new image cannot be named by a digest, as in {name}")))
        }
    }
}

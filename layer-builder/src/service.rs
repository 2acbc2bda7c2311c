//! `BuilderService`: from requests to the work, and from its results to messages.

use std::sync::Arc;

use futures::TryFutureExt;
use lamina_blobstore::{ImageLayer, StoredImage, Tenant};
use lamina_proto::v1::{
    CommitImageRequest, Image, ImportImageRequest, ImportImageResponse, Layer, PullImageRequest,
    PushImageRequest, UploadLayerRequest, UploadLayerResponse,
    builder_service_server::BuilderService,
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Shared,
    commit::commit,
    error::Error,
    events::{EventStream, Events},
    import::{Import, import, upload},
    job::Job,
    pull::pull,
    push::push,
};

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub Arc<Shared>);

/// Whose call this is. Callers have no identity yet, so there is one tenant.
fn tenant_of<T>(_request: &Request<T>) -> Tenant {
    Tenant::default()
}

impl Service {
    /// Starts a job whose caller gets no events.
    async fn job(&self, tenant: Tenant) -> Result<Job, Error> {
        Job::start(self.0.clone(), tenant, Events::default()).await
    }
}

#[tonic::async_trait]
impl BuilderService for Service {
    type PrepareImageStream = EventStream;
    type PushImageStream = EventStream;

    async fn prepare_image(&self, request: Request<PullImageRequest>) -> Reply<EventStream> {
        let (shared, tenant, request) = (self.0.clone(), tenant_of(&request), request.into_inner());
        Ok(Response::new(Events::stream(|events| {
            pull(shared, tenant, request, events).map_ok(image)
        })))
    }

    async fn import_image(
        &self,
        request: Request<ImportImageRequest>,
    ) -> Reply<ImportImageResponse> {
        let job = self.job(tenant_of(&request)).await?;
        let outcome = import(&job, request.into_inner()).await;
        job.end().await;
        Ok(Response::new(match outcome? {
            Import::Done(stored) => {
                ImportImageResponse { image: Some(image(*stored)), missing_layers: Vec::new() }
            }
            Import::Lacks(missing_layers) => ImportImageResponse { image: None, missing_layers },
        }))
    }

    async fn upload_layer(
        &self,
        request: Request<Streaming<UploadLayerRequest>>,
    ) -> Reply<UploadLayerResponse> {
        let job = self.job(tenant_of(&request)).await?;
        let layer = upload(&job, request.into_inner()).await;
        job.end().await;
        Ok(Response::new(UploadLayerResponse { warnings: layer?.warnings }))
    }

    async fn commit_image(&self, request: Request<Streaming<CommitImageRequest>>) -> Reply<Image> {
        let job = self.job(tenant_of(&request)).await?;
        let stored = commit(&job, request.into_inner()).await;
        job.end().await;
        Ok(Response::new(image(stored?)))
    }

    async fn push_image(&self, request: Request<PushImageRequest>) -> Reply<EventStream> {
        let (shared, tenant, request) = (self.0.clone(), tenant_of(&request), request.into_inner());
        Ok(Response::new(Events::stream(|events| {
            push(shared, tenant, request, events).map_ok(image)
        })))
    }
}

fn image(StoredImage { reference, record }: StoredImage) -> Image {
    let digest = record.digest.to_string();
    Image {
        name: reference
            .as_ref()
            .map_or_else(|| digest.clone(), |reference| reference.name.to_string()),
        digest,
        platform: record.platform,
        layers: record.layers.iter().map(layer).collect(),
        config_json: String::from_utf8_lossy(&record.config).into_owned(),
        update_time: reference.map(|reference| reference.update_time.into()),
    }
}

fn layer(ImageLayer { layer, .. }: &ImageLayer) -> Layer {
    Layer {
        digest: layer.digest.to_string(),
        size_bytes: layer.size,
        diff_id: layer.diff_id.to_string(),
        blob_id: layer.blob.id.to_string(),
        blob_size_bytes: layer.blob.size,
    }
}

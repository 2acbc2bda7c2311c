//! `BuilderService`: from requests to the work, and from its results to messages.

use std::sync::Arc;

use futures::TryFutureExt;
use lamina_blobstore::{StoredImage, Tenant};
use lamina_proto::v1::{
    CommitImageRequest, Image, ImagePlan, ImportImageRequest, ImportImageResponse,
    PrepareLayerRequest, PullImageRequest, PushImageRequest, UploadLayerRequest,
    UploadLayerResponse, builder_service_server::BuilderService,
};
use lamina_service::{
    access::{Caller, Role},
    stored,
};
use tokio::sync::OwnedSemaphorePermit;
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Shared,
    commit::commit,
    error::Error,
    events::{EventStream, Events},
    import::{Import, import, upload},
    job::Job,
    layer::Claim,
    pull,
    push::push,
};

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Service(pub Arc<Shared>);

/// A call that the builder has taken on. It counts against `max_calls` until it is dropped.
struct Call {
    shared: Arc<Shared>,
    caller: Caller,
    _place: OwnedSemaphorePermit,
}

impl Service {
    /// Tenants must come by way of a host, which holds them to their quotas.
    fn admit<T>(&self, request: Request<T>) -> Result<(Call, T), Status> {
        let (caller, message) = Caller::of(request)?;
        caller.require(Role::Service)?;
        let overloaded = |_| Error::Overloaded(self.0.config.max_calls.get());
        let place = self.0.calls.clone().try_acquire_owned().map_err(overloaded)?;
        Ok((Call { shared: self.0.clone(), caller, _place: place }, message))
    }
}

impl Call {
    /// Starts a job whose caller gets no events.
    async fn job(&self) -> Result<Job, Error> {
        Job::start(self.shared.clone(), self.caller.tenant().clone(), Events::default()).await
    }

    /// Streams the events of `work` on the image `name`.
    fn stream<F, T>(
        self,
        name: &str,
        work: impl FnOnce(Arc<Shared>, Tenant, Events) -> F,
    ) -> EventStream
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
        T: Into<Option<StoredImage>>,
    {
        Events::stream(|events| {
            work(self.shared.clone(), self.caller.about(name).clone(), events).map_ok(
                move |stored| {
                    drop(self);
                    stored.into().map(|image| stored::image(&image))
                },
            )
        })
    }
}

#[tonic::async_trait]
impl BuilderService for Service {
    type PrepareImageStream = EventStream;
    type PrepareLayerStream = EventStream;
    type PushImageStream = EventStream;

    async fn prepare_image(&self, request: Request<PullImageRequest>) -> Reply<EventStream> {
        let (call, request) = self.admit(request)?;
        Ok(Response::new(call.stream(&request.name.clone(), |shared, tenant, events| {
            pull::image(shared, tenant, request, events)
        })))
    }

    async fn plan_image(&self, request: Request<PullImageRequest>) -> Reply<ImagePlan> {
        let (call, request) = self.admit(request)?;
        let tenant = call.caller.about(&request.name).clone();
        let missing_layers = pull::plan(call.shared.clone(), tenant, request).await?;
        Ok(Response::new(ImagePlan { missing_layers }))
    }

    async fn prepare_layer(&self, request: Request<PrepareLayerRequest>) -> Reply<EventStream> {
        let (call, PrepareLayerRequest { image, layer }) = self.admit(request)?;
        let (image, claim) = (image.unwrap_or_default(), Claim::parse(&layer.unwrap_or_default())?);
        Ok(Response::new(call.stream(&claim.digest.to_string(), |shared, tenant, events| {
            pull::layer(shared, tenant, image, claim, events).map_ok(|()| None)
        })))
    }

    async fn import_image(
        &self,
        request: Request<ImportImageRequest>,
    ) -> Reply<ImportImageResponse> {
        let (call, request) = self.admit(request)?;
        let job = call.job().await?;
        let outcome = import(&job, request).await;
        job.end().await;
        Ok(Response::new(match outcome? {
            Import::Done(stored) => ImportImageResponse {
                image: Some(stored::image(&stored)),
                missing_layers: Vec::new(),
            },
            Import::Lacks(missing_layers) => ImportImageResponse { image: None, missing_layers },
        }))
    }

    async fn upload_layer(
        &self,
        request: Request<Streaming<UploadLayerRequest>>,
    ) -> Reply<UploadLayerResponse> {
        let (call, parts) = self.admit(request)?;
        let job = call.job().await?;
        let layer = upload(&job, parts).await;
        job.end().await;
        Ok(Response::new(UploadLayerResponse { warnings: layer?.warnings }))
    }

    async fn commit_image(&self, request: Request<Streaming<CommitImageRequest>>) -> Reply<Image> {
        let (call, parts) = self.admit(request)?;
        let job = call.job().await?;
        let stored = commit(&job, parts).await;
        job.end().await;
        Ok(Response::new(stored::image(&stored?)))
    }

    async fn push_image(&self, request: Request<PushImageRequest>) -> Reply<EventStream> {
        let (call, request) = self.admit(request)?;
        Ok(Response::new(call.stream(&request.name.clone(), |shared, tenant, events| {
            push(shared, tenant, request, events)
        })))
    }
}

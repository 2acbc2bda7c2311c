//! `ImageService`.

use std::sync::Arc;

use futures::StreamExt;
use lamina_blobstore::{Digest, ImageName};
use lamina_proto::{
    page,
    v1::{
        self, image_event::Event, image_service_server::ImageService, upload_layer_request::Part,
    },
};
use lamina_service::access::Caller;
use lamina_service::stored;
use tonic::{Request, Response, Streaming};

use super::{
    Api, Replies, Reply, first,
    progress::{Progress, Step},
    replay,
};
use crate::{builders::Client, error::Error, image::follow};

#[tonic::async_trait]
impl ImageService for Api {
    type PullImageStream = Replies<v1::ImageEvent>;
    type PushImageStream = Replies<v1::ImageEvent>;

    async fn pull_image(
        &self,
        request: Request<v1::PullImageRequest>,
    ) -> Reply<Self::PullImageStream> {
        let (core, (caller, request)) = (self.0.clone(), Caller::of(request)?);
        let tenant = caller.about(&request.name).clone();
        request.hosts.iter().try_for_each(|host| self.check_host(&caller, host))?;
        Ok(image_events(|progress| async move {
            let observe = |event| progress.observe(event);
            let image = core.resolve_image(&tenant, &request, &observe).await?;
            core.fetch_image(&image.record, &observe).await.map(|()| stored::image(&image))
        }))
    }

    async fn import_image(
        &self,
        request: Request<v1::ImportImageRequest>,
    ) -> Reply<v1::ImportImageResponse> {
        let (caller, request) = Caller::of(request)?;
        let digest = Digest::of(&request.manifest).to_string();
        let tenant = caller.about(if request.name.is_empty() { &digest } else { &request.name });
        let import = |mut builder: Client| {
            let request = request.clone();
            async move { builder.import_image(request).await.map_err(Error::builder) }
        };
        Ok(Response::new(self.0.builders.any(tenant, &digest, import).await?.into_inner()))
    }

    async fn upload_layer(
        &self,
        request: Request<Streaming<v1::UploadLayerRequest>>,
    ) -> Reply<v1::UploadLayerResponse> {
        let (caller, mut parts) = Caller::of(request)?;
        let head = first(&mut parts).await?;
        let Some(Part::Source(v1::LayerSource { digest, .. })) = head.part.clone() else {
            return Err(Error::Invalid("an upload must begin with its source".into()).into());
        };
        let upload = |mut builder: Client| async move {
            builder.upload_layer(replay(head, parts)).await.map_err(Error::builder)
        };
        let uploaded = self.0.builders.one(caller.about(&digest), &digest, upload).await?;
        Ok(Response::new(uploaded.into_inner()))
    }

    async fn push_image(
        &self,
        request: Request<v1::PushImageRequest>,
    ) -> Reply<Self::PushImageStream> {
        let (core, (caller, request)) = (self.0.clone(), Caller::of(request)?);
        let tenant = caller.about(&request.name).clone();
        Ok(image_events(|progress| async move {
            let (request, observe) = (&request, &|event| progress.observe(event));
            let push = |mut builder: Client| async move {
                follow(builder.push_image(request.clone()).await, observe).await
            };
            core.builders.any(&tenant, &request.name, push).await
        }))
    }

    async fn get_image(&self, request: Request<v1::GetImageRequest>) -> Reply<v1::Image> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(stored::image(
            &self.0.find_image(caller.tenant(), &parse(&request.name)?).await?,
        )))
    }

    async fn list_images(
        &self,
        request: Request<v1::ListImagesRequest>,
    ) -> Reply<v1::ListImagesResponse> {
        let (caller, v1::ListImagesRequest { page_size, page_token }) = Caller::of(request)?;
        let after = (!page_token.is_empty()).then(|| parse(&page_token)).transpose()?;
        let found = self
            .0
            .store
            .list_images(caller.tenant(), after.as_ref(), page::size(page_size) + 1)
            .await;
        let brief = |image| v1::Image { config_json: String::new(), ..stored::image(&image) };
        let found = found.map_err(Error::from)?.into_iter().map(brief);
        let (images, next_page_token) = page::take(found, page_size, |image| image.name.clone());
        Ok(Response::new(v1::ListImagesResponse { images, next_page_token }))
    }

    async fn delete_image(&self, request: Request<v1::DeleteImageRequest>) -> Reply<()> {
        let (caller, request) = Caller::of(request)?;
        let (tenant, name) = (caller.about(&request.name), parse(&request.name)?);
        let existed = self.0.store.delete_ref(tenant, &name).await.map_err(Error::from)?;
        self.0.known_images.forget(tenant, &name).await?;
        if existed {
            Ok(Response::new(()))
        } else {
            Err(Error::ImageNotFound(format!("named {name}")).into())
        }
    }
}

/// Streams what `work` observes, and then its image.
fn image_events<F>(work: impl FnOnce(Arc<Progress>) -> F) -> Response<Replies<v1::ImageEvent>>
where
    F: Future<Output = Result<v1::Image, Error>> + Send + 'static,
{
    let progress = Arc::<Progress>::default();
    let work = work(progress.clone());
    let events = async_stream::try_stream! {
        for await step in progress.during(work) {
            let event = match step {
                Step::Event(event) => event,
                Step::Done(image) => Event::Image(image?),
            };
            yield v1::ImageEvent { event: Some(event) };
        }
    };
    Response::new(events.boxed())
}

fn parse(name: &str) -> Result<ImageName, Error> {
    Ok(name.parse()?)
}

//! `ImageService`.

use futures::StreamExt;
use lamina_blobstore::ImageName;
use lamina_proto::{
    page,
    v1::{self, image_event::Event, image_service_server::ImageService},
};
use tonic::{Request, Response, Streaming};

use super::{
    Api, Replies, Reply, first, forward, forward_all, open,
    progress::{Progress, Step},
    replay,
};
use crate::{error::Error, image::describe};

#[tonic::async_trait]
impl ImageService for Api {
    type PullImageStream = Replies<v1::ImageEvent>;
    type PushImageStream = Replies<v1::ImageEvent>;

    async fn pull_image(
        &self,
        request: Request<v1::PullImageRequest>,
    ) -> Reply<Self::PullImageStream> {
        let (core, (tenant, request)) = (self.0.clone(), open(request));
        let events = async_stream::try_stream! {
            let progress = Progress::default();
            let observe = |event| progress.observe(event);
            let pull = async {
                let image = core.resolve_image(&tenant, request, &observe).await?;
                core.fetch_image(&image.record, &observe).await.map(|()| describe(&image))
            };
            for await step in progress.during(pull) {
                let event = match step {
                    Step::Event(event) => event,
                    Step::Done(image) => Event::Image(image?),
                };
                yield v1::ImageEvent { event: Some(event) };
            }
        };
        Ok(Response::new(events.boxed()))
    }

    async fn import_image(
        &self,
        request: Request<v1::ImportImageRequest>,
    ) -> Reply<v1::ImportImageResponse> {
        forward(self.0.builder.clone().import_image(request.into_inner()).await, Error::builder)
    }

    async fn upload_layer(
        &self,
        request: Request<Streaming<v1::UploadLayerRequest>>,
    ) -> Reply<v1::UploadLayerResponse> {
        let mut parts = request.into_inner();
        let parts = replay(first(&mut parts).await?, parts);
        forward(self.0.builder.clone().upload_layer(parts).await, Error::builder)
    }

    async fn push_image(
        &self,
        request: Request<v1::PushImageRequest>,
    ) -> Reply<Self::PushImageStream> {
        forward_all(self.0.builder.clone().push_image(request.into_inner()).await, Error::builder)
    }

    async fn get_image(&self, request: Request<v1::GetImageRequest>) -> Reply<v1::Image> {
        let (tenant, request) = open(request);
        Ok(Response::new(describe(&self.0.find_image(&tenant, &parse(&request.name)?).await?)))
    }

    async fn list_images(
        &self,
        request: Request<v1::ListImagesRequest>,
    ) -> Reply<v1::ListImagesResponse> {
        let (tenant, v1::ListImagesRequest { page_size, page_token }) = open(request);
        let after = (!page_token.is_empty()).then(|| parse(&page_token)).transpose()?;
        let found =
            self.0.store.list_images(&tenant, after.as_ref(), page::size(page_size) + 1).await;
        let brief = |image| v1::Image { config_json: String::new(), ..describe(&image) };
        let found = found.map_err(Error::from)?.into_iter().map(brief);
        let (images, next_page_token) = page::take(found, page_size, |image| image.name.clone());
        Ok(Response::new(v1::ListImagesResponse { images, next_page_token }))
    }

    async fn delete_image(&self, request: Request<v1::DeleteImageRequest>) -> Reply<()> {
        let (tenant, request) = open(request);
        let name = parse(&request.name)?;
        let existed = self.0.store.delete_ref(&tenant, &name).await.map_err(Error::from)?;
        if existed {
            Ok(Response::new(()))
        } else {
            Err(Error::ImageNotFound(format!("named {name}")).into())
        }
    }
}

fn parse(name: &str) -> Result<ImageName, Error> {
    Ok(name.parse()?)
}

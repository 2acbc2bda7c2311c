//! Images that the caller uploads.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use lamina_proto::{
    Reason,
    v1::{
        ImportImageRequest, ImportImageResponse, LayerSource, UploadLayerRequest,
        upload_layer_request::Part,
    },
};
use serde_json::json;
use tonic::Status;

use crate::support::*;

pub async fn import(
    builder: &Harness,
    name: &str,
    image: &Image,
) -> Result<ImportImageResponse, Status> {
    let (manifest, config) = (image.manifest_bytes(), image.config_bytes());
    Ok(builder
        .client()
        .import_image(ImportImageRequest {
            platform: String::new(),
            name: name.into(),
            manifest,
            config,
        })
        .await?
        .into_inner())
}

pub async fn upload(
    builder: &Harness,
    parts: impl Stream<Item = Part> + Send + 'static,
) -> Result<(), Status> {
    builder
        .client()
        .upload_layer(parts.map(|part| UploadLayerRequest { part: Some(part) }))
        .await
        .map(drop)
}

fn source(layer: &Layer) -> LayerSource {
    LayerSource {
        digest: layer.name(),
        size_bytes: layer.bytes.len() as u64,
        diff_id: layer.diff_id.to_string(),
    }
}

pub fn parts(layer: &Layer, bytes: &[u8]) -> impl Stream<Item = Part> + use<> {
    let data = bytes.chunks(100_000).map(|piece| Part::Data(Bytes::copy_from_slice(piece)));
    stream::iter(Vec::from_iter([Part::Source(source(layer))].into_iter().chain(data)))
}

#[tokio::test]
async fn an_import_asks_once_for_each_missing_layer() {
    let builder = Harness::start().await;
    let (base, top) = (Layer::new("base", 1_500_000), Layer::new("top", 10));
    let image = Image::of(&[&top, &base, &top]);
    upload(&builder, parts(&base, &base.bytes)).await.unwrap();
    // A layer that is there already is answered before its data has been sent.
    upload(&builder, parts(&base, &base.bytes).chain(stream::pending())).await.unwrap();

    let response = import(&builder, "app", &image).await.unwrap();
    assert_eq!(response, ImportImageResponse { image: None, missing_layers: vec![source(&top)] });
    upload(&builder, parts(&top, &top.bytes)).await.unwrap();
    for (given, full) in [("app", "docker.io/library/app:latest"), ("", &image.digest())] {
        let imported = import(&builder, given, &image).await.unwrap().image.unwrap();
        assert_eq!((imported.name.as_str(), imported.layers.len()), (full, 3));
        assert_eq!(builder.record(full).await.digest.to_string(), image.digest());
    }
}

#[tokio::test]
async fn a_bad_upload_publishes_nothing() {
    let builder = Harness::with(json!({"stall_timeout": "3s"})).await;
    let [plain, other] = [tar("file", 5000), tar("other", 5000)];
    let layer = Layer::encoded(&plain, plain.clone());

    // Without its end marker this is still a whole tar.
    let cut = || parts(&layer, &plain[..plain.len() - 1024]);
    assert_fails(
        upload(&builder, cut()).await,
        Reason::UploadIncomplete,
        &[&layer.name(), "cut after"],
    );
    assert_fails(
        upload(&builder, cut().chain(stream::pending())).await,
        Reason::UploadIncomplete,
        &["stalled"],
    );
    assert_fails(
        upload(&builder, parts(&layer, &other)).await,
        Reason::DigestMismatch,
        &[&layer.name()],
    );
    assert_fails(
        upload(&builder, parts(&layer, &plain).skip(1)).await,
        Reason::InvalidRequest,
        &["source"],
    );
    assert_fails(
        upload(&builder, cut().chain(cut())).await,
        Reason::InvalidRequest,
        &["one source"],
    );
    builder.assert_nothing_published();
}

#[tokio::test]
async fn documents_and_names_must_agree() {
    let (builder, image) = (Harness::start().await, Image::of(&[]));
    let request = ImportImageRequest {
        platform: String::new(),
        name: String::new(),
        manifest: image.manifest_bytes(),
        config: "{}".into(),
    };
    assert_fails(
        builder.client().import_image(request).await,
        Reason::DigestMismatch,
        &["configuration"],
    );
    let other = Layer::new("file", 1).name();
    assert_fails(
        import(&builder, &format!("app@{other}"), &image).await,
        Reason::InvalidRequest,
        &[&image.digest()],
    );
    builder.assert_nothing_published();

    assert!(import(&builder, "scratch", &image).await.unwrap().image.unwrap().layers.is_empty());
}

//! Registries that are busy, slow, cut off or dead.

use std::{
    future::pending,
    time::{Duration, SystemTime},
};

use axum::response::{IntoResponse, Response};
use lamina_proto::Reason;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

use crate::support::*;

struct Scene {
    builder: Harness,
    registry: Registry,
    layer: Layer,
    name: String,
}

impl Scene {
    async fn new(config: Value) -> Self {
        let (registry, layer) = (Registry::start().await, Layer::new("file", 100_000));
        let name = registry.add("app", &Image::of(&[&layer]));
        Self { builder: Harness::with(config).await, registry, layer, name }
    }

    /// Pulls through these first answers for the layer, and returns the requests for it.
    async fn survive(&self, answers: impl IntoIterator<Item = Response>) -> Vec<Seen> {
        self.registry.answer_next("GET", &self.layer.name(), answers);
        self.builder.pull(&self.name).await.unwrap();
        self.registry.seen("GET", &self.layer.name())
    }

    fn second_half(&self) -> String {
        format!("bytes={}-", self.layer.bytes.len() / 2)
    }
}

fn busy(retry_after: &str) -> Response {
    with_header(status(429), "retry-after", retry_after)
}

#[tokio::test]
async fn retry_after_is_obeyed_in_seconds() {
    let requests = Scene::new(json!({})).await.survive([busy("2")]).await;
    assert!(requests[1].time - requests[0].time >= Duration::from_secs(2));
}

#[tokio::test]
async fn retry_after_is_obeyed_as_a_date() {
    let scene = Scene::new(json!({})).await;
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(4));
    let requests = scene.survive([busy(&date)]).await;
    assert!(
        SystemTime::now() - requests[1].time.elapsed() >= httpdate::parse_http_date(&date).unwrap()
    );
}

#[tokio::test]
async fn a_long_retry_after_is_reported_rather_than_sat_out() {
    let scene = Scene::new(json!({})).await;
    scene.registry.answer_next("GET", "/manifests/", [busy("21600")]);
    assert_fails(
        scene.builder.pull(&scene.name).await,
        Reason::RegistryUnavailable,
        &["429", "21600 s"],
    );
}

#[tokio::test]
async fn waits_double_when_the_registry_names_none() {
    let scene = Scene::new(json!({})).await;
    scene.registry.answer_next("GET", "/manifests/", [status(500), status(429)]);
    let requests = scene.survive([status(429), status(502), status(503)]).await;
    for (pair, least) in requests.windows(2).zip([250, 500, 1000]) {
        assert!(pair[1].time - pair[0].time >= Duration::from_millis(least));
    }
    assert_eq!(requests.len(), 4);
}

#[tokio::test]
async fn attempts_are_bounded_and_refusals_get_one() {
    for (code, attempts) in [(503, 3), (400, 1)] {
        let Scene { builder, registry, layer, name } = Scene::new(json!({"attempts": 3})).await;
        registry.answer_next("GET", &layer.name(), (0..10).map(|_| status(code)));
        assert_fails(
            builder.pull(&name).await,
            Reason::RegistryUnavailable,
            &[&layer.name(), &code.to_string()],
        );
        assert_eq!(registry.seen("GET", &layer.name()).len(), attempts);
        builder.assert_nothing_published();
    }
}

#[tokio::test]
async fn a_cut_blob_resumes() {
    let scene = Scene::new(json!({})).await;
    let requests = scene.survive([cut(&scene.layer.bytes)]).await;
    assert_eq!(
        Vec::from_iter(requests.iter().map(|it| it.header("range"))),
        [None, Some(&*scene.second_half())]
    );
}

#[tokio::test]
async fn a_cut_blob_resumes_at_a_registry_that_ignores_ranges() {
    let scene = Scene::new(json!({})).await;
    let bytes = &scene.layer.bytes;
    assert_eq!(
        scene.survive([cut(bytes), cut(bytes), bytes.clone().into_response()]).await.len(),
        3
    );
}

#[tokio::test]
async fn a_blob_that_is_always_cut_fails() {
    let Scene { builder, registry, layer, name } = Scene::new(json!({"attempts": 2})).await;
    registry.answer_next("GET", &layer.name(), (0..10).map(|_| cut(&layer.bytes)));
    assert_fails(
        builder.pull(&name).await,
        Reason::RegistryUnavailable,
        &[&layer.name(), "broke off"],
    );
    builder.assert_nothing_published();
}

#[tokio::test]
async fn a_stall_is_retried_before_the_headers_and_within_the_body() {
    let scene = Scene::new(json!({"stall_timeout": "2s"})).await;
    let requests = scene.survive([silence(), halves(&scene.layer.bytes, pending())]).await;
    assert_eq!(requests[2].header("range"), Some(&*scene.second_half()));
}

#[tokio::test]
async fn a_registry_that_never_answers_gets_two_attempts() {
    let Scene { builder, registry, name, .. } = Scene::new(json!({"stall_timeout": "1s"})).await;
    registry.intercept(|_| Some(silence()));
    assert_fails(
        builder.pull(&name).await,
        Reason::RegistryUnavailable,
        &[&registry.host, "stalled for 1s"],
    );
    assert!(registry.seen("GET", "").len() <= 2);
}

#[tokio::test]
async fn a_dead_registry_is_named() {
    // Bound, so that no other test gets the port, but not listening.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let host = socket.local_addr().unwrap();
    let result = Harness::start().await.pull(&format!("{host}/app")).await;
    assert_fails(
        result,
        Reason::RegistryUnavailable,
        &[&format!("{host} cannot be reached: Connection refused")],
    );
}

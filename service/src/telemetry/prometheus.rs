//! The `/metrics` page.

use std::{io, net::SocketAddr};

use axum::{Router, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use opentelemetry_prometheus::PrometheusExporter;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::{net::TcpListener, task::spawn_blocking};

use crate::Error;

/// Serves what the returned reader collects, for as long as the runtime lives.
pub(super) async fn serve(address: SocketAddr) -> Result<PrometheusExporter, Error> {
    let failed = |error| Error::Settings(format!("cannot serve metrics on {address}: {error}"));
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    let registry = Registry::new();
    let reader = opentelemetry_prometheus::exporter().with_registry(registry.clone());
    let reader = reader.scope_info_enabled(false).build();

    let answer = async move || match page(registry).await {
        Ok(text) => Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/metrics", get(answer))).into_future());
    reader.map_err(io::Error::other).map_err(failed)
}

/// Some gauges read files.
async fn page(registry: Registry) -> io::Result<String> {
    let text = spawn_blocking(move || TextEncoder::new().encode_to_string(&registry.gather()));
    text.await?.map_err(io::Error::other)
}

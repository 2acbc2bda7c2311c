//! Exporters, as the `OTEL_*` variables ask for them.

use std::env;

use opentelemetry::KeyValue;
use opentelemetry_otlp::{ExporterBuildError, MetricExporter, SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use tonic::transport::ClientTlsConfig;

use crate::Error;

pub(super) fn spans() -> Result<Option<SpanExporter>, Error> {
    exporter("TRACES", |tls| SpanExporter::builder().with_tonic().with_tls_config(tls).build())
}

pub(super) fn metrics() -> Result<Option<MetricExporter>, Error> {
    exporter("METRICS", |tls| MetricExporter::builder().with_tonic().with_tls_config(tls).build())
}

fn exporter<E>(
    signal: &str,
    build: impl FnOnce(ClientTlsConfig) -> Result<E, ExporterBuildError>,
) -> Result<Option<E>, Error> {
    let setting = |key| {
        variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{key}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{key}")))
    };
    let says = |name: &str, word| variable(name).is_some_and(|it| it.eq_ignore_ascii_case(word));
    let is_off =
        says("OTEL_SDK_DISABLED", "true") || says(&format!("OTEL_{signal}_EXPORTER"), "none");
    let Some(endpoint) = setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
    let failed = |why| Error::Settings(format!("cannot export telemetry to {endpoint}: {why}"));
    if let Some(protocol) = setting("PROTOCOL").filter(|protocol| protocol != "grpc") {
        return Err(failed(format!("its protocol must be grpc, not {protocol}")));
    }
    let mut tls = ClientTlsConfig::new();
    if !endpoint.starts_with("http://") {
        tls = tls.with_native_roots();
    }
    build(tls).map(Some).map_err(|error| failed(error.to_string()))
}

/// What the environment says of this process, over what it says of itself.
pub(super) fn resource(name: &'static str) -> Resource {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let own = [
        KeyValue::new("service.name", name),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("service.instance.id", format!("{machine}/{}", std::process::id())),
    ];
    let given = Resource::builder().build();
    let given = given.iter().filter(|(_, value)| !value.as_str().starts_with("unknown_service"));
    let given = given.map(|(key, value)| KeyValue::new(key.clone(), value.clone()));
    Resource::builder_empty().with_attributes(own).with_attributes(given).build()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

//! What an OTLP collector receives of one `lamina run`.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use opentelemetry_proto::tonic::{
    collector::{
        metrics::v1::{
            ExportMetricsServiceRequest, ExportMetricsServiceResponse,
            metrics_service_server::{MetricsService, MetricsServiceServer},
        },
        trace::v1::{
            ExportTraceServiceRequest, ExportTraceServiceResponse,
            trace_service_server::{TraceService, TraceServiceServer},
        },
    },
    common::v1::any_value::Value::StringValue,
    trace::v1::Span,
};
use tonic::{
    Request, Response, Result,
    transport::{Server, server::TcpIncoming},
};

use super::*;
use crate::support::Registry;

#[derive(Clone, Default)]
struct Collector {
    /// Each span, with the name of its service.
    spans: Arc<Mutex<Vec<(String, Span)>>>,
    metrics: Arc<Mutex<BTreeSet<String>>>,
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>> {
        for batch in request.into_inner().resource_spans {
            let mut attributes = batch.resource.unwrap().attributes.into_iter();
            let name = attributes.find(|it| it.key == "service.name").unwrap().value.unwrap().value;
            let Some(StringValue(service)) = name else { panic!("{name:?}") };
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.lock().unwrap().extend(spans.map(|span| (service.clone(), span)));
        }
        Ok(Response::new(Default::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Collector {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>> {
        let scopes =
            request.into_inner().resource_metrics.into_iter().flat_map(|it| it.scope_metrics);
        self.metrics.lock().unwrap().extend(scopes.flat_map(|it| it.metrics).map(|it| it.name));
        Ok(Response::new(Default::default()))
    }
}

impl Collector {
    /// Gives its endpoint.
    fn serve(&self) -> String {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let endpoint = format!("http://{}", incoming.local_addr().unwrap());
        let server = Server::builder().add_service(TraceServiceServer::new(self.clone()));
        tokio::spawn(
            server
                .add_service(MetricsServiceServer::new(self.clone()))
                .serve_with_incoming(incoming),
        );
        endpoint
    }

    /// The way from the root to each span whose ancestors have all arrived, and its trace's ID.
    fn paths(&self) -> Vec<(String, String)> {
        let spans = self.spans.lock().unwrap();
        let parent = |(_, child): &&(String, Span)| {
            let ids = (&child.trace_id, &child.parent_span_id);
            spans.iter().find(|(_, span)| (&span.trace_id, &span.span_id) == ids)
        };
        let path = |span| {
            let steps = std::iter::successors(Some(span), parent);
            let steps = steps.map(|(service, span)| {
                format!("{service}:{}", span.name.rsplit('/').next().unwrap())
            });
            let trace = span.1.trace_id.iter().map(|byte| format!("{byte:02x}")).collect();
            (steps.reduce(|path, step| format!("{step} {path}")).unwrap(), trace)
        };
        spans.iter().map(path).collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_is_one_trace_from_the_cli_to_the_store_and_the_guest() {
    let (collector, registry) = (Collector::default(), Registry::start());
    let cluster = Cluster::start(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.serve()),
        ("OTEL_BSP_SCHEDULE_DELAY", "200"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "500"),
        ("LAMINA_GATEWAY_LOG_FORMAT", "json"),
        ("LAMINA_BUILDER_LOG_FORMAT", "json"),
    ]);
    let image = registry.push(&cluster.base.busybox(), "app");
    let run = cluster.clients[0].run(&["--timings", "--fetch", "lazy"], &image, "true").output();
    let lines = run.stderr.lines().skip_while(|line| *line != "lamina: timings").skip(1);
    let phases = Vec::from_iter(lines.filter_map(|line| line.split_whitespace().next())).join(" ");
    assert_eq!(
        phases, "request image fetch queue vmm kernel root command delete total",
        "{}",
        run.stderr
    );

    let create =
        "lamina:lamina lamina-gateway:CreateTetheredSandbox lamina-host:CreateTetheredSandbox";
    let wanted = [
        format!("{create} lamina-builder:PrepareLayer lamina-builder:layer lamina-builder:store"),
        format!("{create} lamina-host:store"),
        format!("{create} lamina-host:start.kernel"),
        format!("{create} lamina-host:start.root"),
        "lamina:lamina lamina-gateway:Exec lamina-host:Exec".into(),
    ];
    let traces = || {
        let paths = collector.paths();
        let trace_of = |wanted| Some(paths.iter().find(|(path, _)| path == wanted)?.1.clone());
        wanted.iter().map(trace_of).collect::<Option<BTreeSet<_>>>()
    };
    eventually("every part of the trace has arrived", || traces().is_some());
    let [trace] = &Vec::from_iter(traces().unwrap())[..] else {
        panic!("{:#?}", collector.paths())
    };

    let log = cluster.gateways[0].stderr()
        + &cluster.builders[0].stderr()
        + &cluster.builders[1].stderr();
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    for (key, value) in [("method", "Exec"), ("message", "converted a layer")] {
        assert!(
            lines.iter().any(|line| line[key] == value && line["trace_id"] == **trace),
            "{log}"
        );
    }

    // The faults were served by another process than the host.
    let metrics = [
        "start.phase.duration",
        "fault.duration",
        "cache.bytes",
        "builder.converted_bytes",
        "gateway.placements",
    ];
    for name in metrics.map(|name| format!("lamina.{name}")) {
        eventually(&name, || collector.metrics.lock().unwrap().contains(&name));
    }
}

//! Checks hosts and builders, over and over.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::future::join_all;
use lamina_service::{Member, telemetry::SCOPE};
use opentelemetry::{KeyValue, global};
use tokio::time::{sleep, timeout};
use tonic::Status;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{Core, error::Peer};

/// For calls that take a peer no work.
const PATIENCE: Duration = Duration::from_secs(5);

/// Whether each member of a pool is up.
type Census = [(Peer, Vec<bool>); 2];

/// Returns after the first round, and goes on for as long as the gateway lives.
pub(crate) async fn watch(core: &Arc<Core>) {
    let census = Arc::new(Mutex::new(round(core).await));
    publish(census.clone());
    let (interval, core) = (core.config.health_interval, Arc::downgrade(core));
    tokio::spawn(async move {
        sleep(interval).await;
        while let Some(core) = core.upgrade() {
            let newest = round(&core).await;
            *census.lock().unwrap_or_else(PoisonError::into_inner) = newest;
            sleep(interval).await;
        }
    });
}

async fn round(core: &Core) -> Census {
    let builders = core.builders.members().await;
    let builders = join_all(builders.iter().map(|builder| async { check(builder).await.is_ok() }));
    let (builders, ()) = tokio::join!(builders, core.hosts.check_patiently());
    let hosts = core.hosts.listed().iter().map(|host| host.is_up()).collect();
    [(Peer::Host, hosts), (Peer::Builder, builders)]
}

fn publish(census: Arc<Mutex<Census>>) {
    let meter = global::meter(SCOPE);
    let gauge = meter.u64_observable_gauge("lamina.gateway.members");
    let gauge = gauge.with_description("Hosts and builders").with_callback(move |gauge| {
        for (kind, members) in census.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            for (state, is_up) in [("up", true), ("down", false)] {
                let labels = [KeyValue::new("kind", kind.name()), KeyValue::new("state", state)];
                gauge.observe(members.iter().filter(|&&it| it == is_up).count() as u64, &labels);
            }
        }
    });
    gauge.build();
}

/// Asks with gRPC health, and tells the member's pool.
pub(crate) async fn check(member: &Member) -> tonic::Result<()> {
    let mut client = HealthClient::new(member.check_connection.clone());
    let health = promptly(client.check(HealthCheckRequest::default())).await;
    let outcome = health.and_then(|health| match health.status() {
        ServingStatus::Serving => Ok(()),
        _ => Err(Status::unavailable("it says that it is not serving")),
    });
    member.set_down(outcome.is_err());
    outcome
}

/// The answer to a call that should be quick.
pub(crate) async fn promptly<T>(
    call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
) -> tonic::Result<T> {
    let silent = |_| Status::deadline_exceeded(format!("it did not answer within {PATIENCE:?}"));
    Ok(timeout(PATIENCE, call).await.map_err(silent)??.into_inner())
}

/// Gives up on a call that may be made again once a check finds its member down.
pub(crate) async fn unless_down<T>(
    member: &Member,
    peer: Peer,
    call: impl Future<Output = tonic::Result<T>>,
) -> tonic::Result<T> {
    tokio::select! {
        outcome = call => outcome,
        () = member.found_down() => Err(peer.failure(Status::unavailable("it has failed a health check"))),
    }
}

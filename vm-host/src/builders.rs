//! The builders that a host can ask. They keep no state, so any will do when one fails.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use lamina_blobstore::Tenant;
use lamina_proto::{Reason, v1::builder_service_client::BuilderServiceClient};
use lamina_service::Connection;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// How long a builder that has failed is asked last.
const DISTRUST: Duration = Duration::from_secs(10);

pub(crate) type Client = BuilderServiceClient<Connection>;

pub(crate) struct Builders(Vec<Builder>);

struct Builder {
    connection: Connection,
    failed: Mutex<Option<Instant>>,
}

impl Builders {
    pub fn new(connections: Vec<Connection>) -> Self {
        Self(
            connections
                .into_iter()
                .map(|it| Builder { connection: it, failed: None.into() })
                .collect(),
        )
    }

    /// Makes `attempt` with one builder after another, until one is up and has room.
    ///
    /// Every host tries the same builder first for one `key`, so a burst of calls shares its work.
    pub async fn any<T, F>(
        &self,
        tenant: &Tenant,
        key: &str,
        attempt: impl Fn(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut failure = no_builder();
        for builder in self.in_order(key) {
            match builder.ask(tenant, &attempt).await {
                Err(error) if is_the_builders(&error) => failure = error,
                outcome => return outcome,
            }
        }
        Err(failure)
    }

    /// For a call that cannot be made twice. Its caller's retry will go to another builder.
    pub async fn one<T, F>(
        &self,
        tenant: &Tenant,
        key: &str,
        attempt: impl FnOnce(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.in_order(key).first().ok_or_else(no_builder)?.ask(tenant, attempt).await
    }

    fn in_order(&self, key: &str) -> Vec<&Builder> {
        let mut builders: Vec<_> = self.0.iter().enumerate().collect();
        builders.sort_by_cached_key(|(place, builder)| {
            let failed = *builder.failed.lock().unwrap_or_else(PoisonError::into_inner);
            let weight: [u8; 32] = Sha256::digest(format!("{place}/{key}")).into();
            (failed.filter(|time| time.elapsed() < DISTRUST), weight)
        });
        builders.into_iter().map(|(_, builder)| builder).collect()
    }
}

impl Builder {
    async fn ask<T, F>(&self, tenant: &Tenant, attempt: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let outcome = attempt(Client::new(self.connection.for_tenant(tenant))).await;
        let failure = outcome.as_ref().err().filter(|error| is_the_builders(error));
        if let Some(error) = failure {
            tracing::warn!(%error, "a builder has failed");
        }
        *self.failed.lock().unwrap_or_else(PoisonError::into_inner) =
            failure.map(|_| Instant::now());
        outcome
    }
}

fn is_the_builders(error: &Error) -> bool {
    matches!(error.reason(), Reason::BuilderUnavailable | Reason::Overloaded)
}

fn no_builder() -> Error {
    Error::Reported(Reason::BuilderUnavailable, "this host has no builder".into())
}

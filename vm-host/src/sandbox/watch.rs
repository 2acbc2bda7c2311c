//! Streams sandboxes as they change.

use std::{collections::BTreeMap, sync::Arc};

use futures::Stream;
use lamina_blobstore::Tenant;
use lamina_proto::v1::{Sandbox, WatchSandboxesRequest, sandbox::State};

use crate::{
    error::Result,
    host::Core,
    state::{Record, SandboxId},
};

impl Core {
    pub(crate) async fn watch(
        self: Arc<Self>,
        tenant: Tenant,
        request: WatchSandboxesRequest,
    ) -> Result<impl Stream<Item = Result<Sandbox>>> {
        // Subscribing comes before the first look, so that no change falls between the two.
        let mut changes = self.changes.subscribe(&self.sandboxes).await?;
        let only = match request.sandbox.as_str() {
            "" => None,
            sandbox => Some(self.sandboxes.find(&tenant, sandbox).await?),
        };
        let matches =
            move |record: &Record| record.tenant == tenant && has_labels(record, &request.labels);
        Ok(async_stream::try_stream! {
            let mut told: BTreeMap<SandboxId, Sandbox> = BTreeMap::new();
            if let Some(record) = only.as_ref().filter(|record| matches(record)) {
                told.insert(record.id.clone(), record.public());
                yield record.public();
            }
            let mut change = None;
            loop {
                let ids = match (change, &only) {
                    (Some(id), Some(only)) if id != only.id => Vec::new(),
                    (_, Some(only)) => vec![only.id.clone()],
                    (Some(id), None) => vec![id],
                    (None, None) => {
                        let present = self.sandboxes.all().await?.into_iter().map(|record| record.id);
                        present.chain(told.keys().cloned()).collect()
                    }
                };
                for id in ids {
                    let record = match self.sandboxes.read(&id).await {
                        // It may be another tenant's, whose damage is none of this caller's business.
                        Err(error) if !told.contains_key(&id) => {
                            tracing::warn!(?error, %id, "a watch skips a sandbox");
                            continue;
                        }
                        record => record?,
                    };
                    match record.filter(&matches).map(|record| record.public()) {
                        Some(now) if told.get(&id) == Some(&now) => {}
                        Some(now) => {
                            told.insert(id, now.clone());
                            yield now;
                        }
                        None => if let Some(last) = told.remove(&id) {
                            yield Sandbox { state: State::Deleted.into(), stop_cause: None, vmm_pid: 0, ports: Vec::new(), ..last };
                        },
                    }
                }
                if only.is_some() && told.is_empty() {
                    break;
                }
                // A watcher that has fallen behind looks at everything again.
                change = changes.recv().await.unwrap_or_default();
            }
        })
    }
}

pub(crate) fn has_labels(record: &Record, labels: &BTreeMap<String, String>) -> bool {
    labels.iter().all(|(key, value)| record.spec.labels.get(key) == Some(value))
}

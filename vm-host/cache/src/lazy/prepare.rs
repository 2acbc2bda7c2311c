//! Decides how a sandbox gets each of its blobs.

use std::collections::BTreeSet;

use lamina_blobstore::Blob;
use lamina_types::{Digest, Tenant};
use tokio::time::timeout;

use super::{Attachment, BlobPlan, launch::Launcher, plan::Source, wire::Hello};
use crate::{Cache, ErrorKind, OnProgress, Pin, Result, metrics::Event};

/// How to get the blobs that a cache lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FetchMode {
    /// Lazy for large blobs where this machine can do that, and else eager.
    #[default]
    Auto,
    /// All of each blob, at once.
    Eager,
    /// What is read when it is read, and the rest in the background.
    Lazy,
}

impl Cache {
    /// Gets `blobs` ready for a sandbox whose root is `image`.
    ///
    /// Lazy blobs start to arrive at once, and go on while this process or an [`Attachment`] to
    /// them lives.
    pub async fn prepare(
        &self,
        tenant: &Tenant,
        image: Digest,
        blobs: &[Blob],
        mode: FetchMode,
        progress: OnProgress<'_>,
    ) -> Result<BlobPlan> {
        let (mut eager, mut lazy) = (Vec::new(), Vec::new());
        let distinct = Vec::from_iter(BTreeSet::from_iter(blobs).into_iter().cloned());
        for (is_whole, blob) in self.whole_among(&distinct).await?.into_iter().zip(distinct) {
            if is_whole {
                Event::Hit(blob.size).count();
                continue;
            }
            Event::Miss.count();
            let is_lazy = match mode {
                FetchMode::Auto => blob.size >= self.config.lazy_threshold.as_u64(),
                FetchMode::Eager => false,
                FetchMode::Lazy => true,
            };
            if is_lazy { &mut lazy } else { &mut eager }.push(blob);
        }

        let hello = Hello::new(tenant.clone(), image, lazy.clone());
        let begin = async {
            match self.begin_lazily(hello).await {
                Err(error) if mode == FetchMode::Auto && error.kind() == ErrorKind::Unsupported => {
                    let warning = format!("the start waited for whole images, since {error}");
                    tracing::warn!("{warning}");
                    self.fetch_all(lazy.clone(), progress).await.map(|()| (None, Some(warning)))
                }
                other => other.map(|server| (server, None)),
            }
        };
        let ((server, warning), ()) = tokio::try_join!(begin, self.fetch_all(eager, progress))?;
        let source = |blob: &Blob| match server {
            Some(_) if lazy.contains(blob) => Source::Lazy(blob.clone()),
            _ => Source::Whole(self.entry(blob).whole()),
        };
        Ok(BlobPlan { sources: blobs.iter().map(source).collect(), server, warning })
    }

    async fn begin_lazily(&self, hello: Hello) -> Result<Option<(Launcher, Hello)>> {
        if hello.blobs.is_empty() {
            return Ok(None);
        }
        let launcher = Launcher::new(self)?;
        let server = Some((launcher.clone(), hello.clone()));
        let plan = BlobPlan { sources: Vec::new(), server, warning: None };
        let held = (self.pin(&hello.blobs).await?, plan.attach().await?);
        tokio::spawn(self.clone().keep_filling(held, hello.blobs.clone()));
        Ok(Some((launcher, Hello { is_sandbox: true, ..hello })))
    }

    /// Stays attached until `blobs` are whole or stop arriving, so that sandboxes that are too
    /// short-lived to wait for that still leave a warm host behind.
    async fn keep_filling(self, (_pin, attachment): (Pin, Attachment), blobs: Vec<Blob>) {
        let mut present = 0;
        while timeout(self.config.outage_timeout, attachment.arrival()).await.is_err() {
            match self.arrived(&blobs).await {
                Ok(now) if now == present => return,
                Ok(now) => present = now,
                Err(error) => return tracing::warn!(%error, "no longer filling blobs"),
            }
        }
    }

    /// How much of `blobs` is present.
    async fn arrived(&self, blobs: &[Blob]) -> Result<u64> {
        let mut present = 0;
        for blob in blobs {
            present += self.status(blob).await?.present_bytes;
        }
        Ok(present)
    }
}

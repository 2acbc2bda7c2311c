//! Expiring roots, which keep a sandbox's images after their names are gone.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, ImageRecord, Result, Revision, Store, Tenant, key::Key};

#[derive(Serialize, Deserialize)]
pub(crate) struct HoldRecord {
    #[serde(with = "humantime_serde")]
    pub expire_time: SystemTime,
    pub images: Vec<(Digest, Revision)>,
    /// A later pull may rewrite an image's record to name the same layers in another scope.
    pub blobs: Vec<Blob>,
}

impl Store {
    /// Keeps `images` from garbage collection for `term`, in place of what `holder` held before.
    pub async fn hold(
        &self,
        tenant: &Tenant,
        holder: &str,
        images: &[ImageRecord],
        term: Duration,
    ) -> Result<()> {
        let record = HoldRecord {
            expire_time: SystemTime::now() + term,
            images: images.iter().map(|image| (image.digest, image.revision)).collect(),
            blobs: images.iter().flat_map(ImageRecord::blobs).cloned().collect(),
        };
        self.backend.put_record(&Key::hold(tenant, holder), &record).await
    }

    /// Ends a hold, if there is one.
    pub async fn release(&self, tenant: &Tenant, holder: &str) -> Result<()> {
        self.backend.delete(&Key::hold(tenant, holder)).await
    }
}

//! What a host keeps of itself: its ID, and whether it drains.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use lamina_blobstore::HostId;
use lamina_proto::inner::v1::HostRecord;

use super::{Durability, Sandboxes, record::random, stored};
use crate::error::{Error, Result};

/// Every call blocks. The file is read at each, since other processes may share the home.
#[derive(Clone)]
pub(crate) struct HostFile {
    pub id: HostId,
    path: PathBuf,
    sandboxes: Sandboxes,
}

impl HostFile {
    /// Draws an ID if the home has none.
    pub fn open(path: &Path, sandboxes: &Sandboxes) -> Result<Self> {
        let _registry = sandboxes.lock_registry()?;
        let with_id = |id| Self { id, path: path.into(), sandboxes: sandboxes.clone() };
        match stored::read::<HostRecord>(path)? {
            Some(HostRecord { id, .. }) => id
                .parse()
                .map(with_id)
                .map_err(|_| Error::Damaged(path.into(), "it lacks the host's ID".into())),
            None => {
                let new = with_id(HostId(random()?));
                new.write(None).map(|()| new)
            }
        }
    }

    pub fn drain_deadline(&self) -> Result<Option<SystemTime>> {
        let record = stored::read::<HostRecord>(&self.path)?;
        Ok(record.and_then(|record| record.drain_deadline?.try_into().ok()))
    }

    /// Once this returns, each sandbox that was admitted without regard to the drain is on record.
    pub fn set_drain_deadline(&self, deadline: Option<SystemTime>) -> Result<()> {
        let _registry = self.sandboxes.lock_registry()?;
        self.write(deadline)
    }

    fn write(&self, deadline: Option<SystemTime>) -> Result<()> {
        let record =
            HostRecord { id: self.id.to_string(), drain_deadline: deadline.map(Into::into) };
        stored::write(&self.path, &record, Durability::Synced)
    }
}

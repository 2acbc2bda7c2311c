//! All that a host knows of a sandbox.

use std::{collections::BTreeMap, fmt, path::Path, time::SystemTime};

use bytes::Bytes;
use lamina_blobstore::{HostId, ImageRecord, Subject, Tenant};
use lamina_proto::{
    inner::v1::SandboxRecord,
    v1::{Sandbox, SandboxSpec, StopCause, sandbox::State, stop_cause::Kind},
};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Durability, stored};
use crate::error::{Context, Error, Result};

/// Lowercase hex, so safe as a file name. It ends with the ID of its host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct SandboxId(String);

impl SandboxId {
    pub fn random(host: HostId) -> Result<Self> {
        Ok(Self::new(&random::<{ HostId::SANDBOX_BYTES }>()?, host))
    }

    /// A retry leads to the same ID, so it finds the first try's sandbox with no index.
    pub fn for_request(host: HostId, tenant: &Tenant, request_id: &str) -> Self {
        Self::new(&Sha256::digest(format!("{tenant}/{request_id}"))[..HostId::SANDBOX_BYTES], host)
    }

    fn new(own: &[u8], host: HostId) -> Self {
        Self(format!("{}{host}", hex::encode(own)))
    }

    pub fn parse(text: &str) -> Option<Self> {
        HostId::of_sandbox(text).map(|_| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom(&mut bytes[..], GetRandomFlags::empty()).doing(|| "draw an ID").map(|_| bytes)
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub id: SandboxId,
    pub tenant: Tenant,
    pub spec: SandboxSpec,
    /// What callers see, but for the ID and the spec.
    pub status: Sandbox,
    pub request_id: String,
    pub request_hash: Bytes,
    pub booked: bool,
    pub tethered: bool,
    /// Left as JSON, since most calls never look inside.
    pub images: BTreeMap<String, Bytes>,
    pub pack_bytes: u64,
}

impl Record {
    pub fn new(id: SandboxId, tenant: Tenant, spec: SandboxSpec) -> Self {
        let status = Sandbox {
            host_id: HostId::of_sandbox(id.as_str()).map(|it| it.to_string()).unwrap_or_default(),
            state: State::Starting.into(),
            create_time: Some(SystemTime::now().into()),
            ..Sandbox::default()
        };
        Self {
            id,
            tenant,
            spec,
            status,
            request_id: String::new(),
            request_hash: Bytes::new(),
            booked: false,
            tethered: false,
            images: BTreeMap::new(),
            pack_bytes: 0,
        }
    }

    pub fn state(&self) -> State {
        self.status.state()
    }

    pub fn is_starting(&self) -> bool {
        self.state() == State::Starting
    }

    /// Whether the VM that ran when `earlier` was read still does.
    pub fn is_in_run_of(&self, earlier: &Self) -> bool {
        matches!(self.state(), State::Running | State::Stopping)
            && self.status.start_time == earlier.status.start_time
    }

    /// Fails if another of its tenant's sandboxes among `all` has its name.
    pub fn check_name(&self, all: &[Self]) -> Result<()> {
        let name = &self.spec.name;
        let has_it =
            |it: &Self| it.id != self.id && it.tenant == self.tenant && it.spec.name == *name;
        if !name.is_empty() && all.iter().any(has_it) {
            return Err(Error::NameInUse(name.clone()));
        }
        Ok(())
    }

    /// What it has booked in the store, or is about to.
    pub fn subjects(&self) -> Vec<Subject<'_>> {
        if self.booked { Subject::of(&self.request_id, &self.spec.name) } else { Vec::new() }
    }

    pub fn public(&self) -> Sandbox {
        Sandbox { id: self.id.to_string(), spec: Some(self.spec.clone()), ..self.status.clone() }
    }

    /// Fixes what `name` means for this sandbox, whatever happens to it in the store.
    pub fn pin(&mut self, name: &str, image: &ImageRecord) -> Result<()> {
        let json = serde_json::to_vec(image).doing(|| "encode an image's record")?;
        self.images.insert(name.into(), json.into());
        Ok(())
    }

    pub fn image(&self, name: &str) -> Result<ImageRecord> {
        let json = self.images.get(name).map_or(&[][..], |json| json);
        serde_json::from_slice(json)
            .doing(|| format!("read sandbox {}'s record of {name}", self.id))
    }

    pub fn pinned_images(&self) -> Result<Vec<ImageRecord>> {
        self.images.keys().map(|name| self.image(name)).collect()
    }

    pub fn stop(&mut self, cause: StopCause) {
        self.status = stopped(std::mem::take(&mut self.status), cause);
    }

    /// What has become of a sandbox whose supervisor ended without a word.
    pub fn orphaned(sandbox: Sandbox) -> Sandbox {
        let message = "its supervisor was killed, or its host went down".into();
        stopped(sandbox, StopCause { kind: Kind::Crashed.into(), message, ..StopCause::default() })
    }

    /// A tethered sandbox is not kept once it stops, nor is one that never came up.
    pub fn is_finished(&self) -> bool {
        self.state() == State::Stopped && (self.tethered || self.status.start_time.is_none())
    }

    /// What the record means once it is known that no supervisor lives.
    pub fn without_supervisor(mut self) -> Option<Self> {
        if self.state() != State::Stopped {
            self.status = Self::orphaned(self.status);
        }
        (!self.is_finished()).then_some(self)
    }

    pub(super) fn read(path: &Path) -> Result<Option<Self>> {
        let Some(stored) = stored::read::<SandboxRecord>(path)? else { return Ok(None) };
        let mut status = stored.sandbox.unwrap_or_default();
        match (SandboxId::parse(&status.id), stored.tenant.parse(), status.spec.take()) {
            (Some(id), Ok(tenant), Some(spec)) => Ok(Some(Self {
                id,
                tenant,
                spec,
                status,
                request_id: stored.request_id,
                request_hash: stored.request_hash,
                booked: stored.booked,
                tethered: stored.tethered,
                images: stored.images,
                pack_bytes: stored.pack_bytes,
            })),
            _ => Err(Error::Damaged(path.into(), "it lacks its ID, tenant or spec".into())),
        }
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let stored = SandboxRecord {
            sandbox: Some(self.public()),
            tenant: self.tenant.to_string(),
            request_id: self.request_id.clone(),
            request_hash: self.request_hash.clone(),
            booked: self.booked,
            tethered: self.tethered,
            images: self.images.clone(),
            pack_bytes: self.pack_bytes,
        };
        stored::write(
            path,
            &stored,
            if self.tethered { Durability::Cached } else { Durability::Synced },
        )
    }
}

fn stopped(sandbox: Sandbox, cause: StopCause) -> Sandbox {
    Sandbox {
        state: State::Stopped.into(),
        stop_cause: Some(cause),
        expire_time: None,
        vmm_pid: 0,
        ports: Vec::new(),
        ..sandbox
    }
}

//! Making a sandbox. One that does not come up leaves nothing behind.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use lamina_blobstore::Tenant;
use lamina_proto::v1::{CreateSandboxRequest, PullImageRequest, Sandbox, upper};
use prost::Message;
use sha2::{Digest, Sha256};

use super::{disk, spec, start::Prepared};
use crate::{
    admission,
    error::{Error, Result},
    host::Core,
    image::Observer,
    state::{Admit, Claim, DISK, Record, SandboxId},
    supervisor::Tether,
    task::{blocking, uncancelled},
};

const MAX_REQUEST_ID_BYTES: usize = 128;

impl Core {
    pub(crate) async fn create(
        self: &Arc<Self>,
        tenant: &Tenant,
        request: CreateSandboxRequest,
    ) -> Result<Sandbox> {
        if request.request_id.len() > MAX_REQUEST_ID_BYTES {
            return Err(Error::Invalid(format!(
                "a request ID takes at most {MAX_REQUEST_ID_BYTES} bytes"
            )));
        }
        let id = match request.request_id.as_str() {
            "" => SandboxId::random()?,
            request_id => SandboxId::for_request(tenant, request_id),
        };
        let record =
            Record { request_hash: hash(&request), ..self.new_record(id, tenant, &request)? };
        // Another try of this request may get there first, and may yet fail.
        loop {
            match self.sandboxes.wait_while(&record.id, Record::is_starting).await? {
                Some(first) if first.request_hash == record.request_hash => {
                    return Ok(first.public());
                }
                Some(other) => return Err(Error::RequestIdReused(other.id.to_string())),
                None => {}
            }
            if let Some((sandbox, _)) = self.try_create(record.clone(), &request, &|_| {}).await? {
                return Ok(sandbox);
            }
        }
    }

    /// The sandbox lives until its tether is dropped.
    pub(crate) async fn create_tethered(
        self: &Arc<Self>,
        tenant: &Tenant,
        request: CreateSandboxRequest,
        observe: Observer<'_>,
    ) -> Result<(Sandbox, Tether)> {
        if !request.request_id.is_empty() {
            return Err(Error::Invalid(
                "a tethered sandbox ends with its call, so it takes no request ID".into(),
            ));
        }
        loop {
            let record = Record {
                tethered: true,
                ..self.new_record(SandboxId::random()?, tenant, &request)?
            };
            if let Some(created) = self.try_create(record, &request, observe).await? {
                return Ok(created);
            }
        }
    }

    fn new_record(
        &self,
        id: SandboxId,
        tenant: &Tenant,
        request: &CreateSandboxRequest,
    ) -> Result<Record> {
        if let Some(file) = request.files.iter().find(|file| !file.path.starts_with('/')) {
            return Err(Error::Invalid(format!("the file {:?} needs an absolute path", file.path)));
        }
        Ok(Record::new(
            id,
            tenant.clone(),
            spec::complete(request.spec.clone().unwrap_or_default(), &self.config)?,
        ))
    }

    /// Returns `None` if the ID is taken.
    async fn try_create(
        self: &Arc<Self>,
        mut record: Record,
        request: &CreateSandboxRequest,
        observe: Observer<'_>,
    ) -> Result<Option<(Sandbox, Tether)>> {
        let (ticket, spec) = (self.boots.ticket(&record.tenant)?, record.spec.clone());
        self.check_room(&record).await?;
        for name in spec::image_names(&spec) {
            let pull = PullImageRequest {
                name: name.into(),
                policy: request.pull_policy,
                platform: spec.platform.clone(),
                credentials: request.credentials.clone(),
            };
            let image = self.image_to_boot(&record.tenant, &pull, observe).await?;
            record.pin(name, &image)?;
        }
        let prepared = self.prepare(&mut record, ticket, request.files.clone(), observe).await?;
        let core = self.clone();
        uncancelled(async move {
            let Some(claim) = core.register(&record, &prepared, None).await? else {
                return Ok(None);
            };
            core.launch(claim, record, prepared).await.map(Some)
        })
        .await
    }

    /// Saves a pull for a sandbox that would be refused. Registering it has the last word.
    pub(super) async fn check_room(&self, record: &Record) -> Result<()> {
        admission::admit(record, &self.sandboxes.all().await?, &self.config)
    }

    pub(super) fn admission(&self) -> impl Admit {
        let config = self.config.clone();
        move |new: &Record, all: &[Record]| admission::admit(new, all, &config)
    }

    /// Puts a sandbox on record, with a disk upper that is new or else a copy of `original`.
    pub(super) async fn register(
        &self,
        record: &Record,
        prepared: &Prepared,
        original: Option<PathBuf>,
    ) -> Result<Option<Claim>> {
        let Some(claim) = self.sandboxes.register(record, self.admission()).await? else {
            return Ok(None);
        };
        let Some(&upper::Kind::Disk(upper::Disk { size_bytes })) = spec::upper(&record.spec) else {
            return Ok(Some(claim));
        };
        let (path, mke2fs) = (claim.folder().join(DISK), prepared.machine.mke2fs.clone());
        let made = blocking(move || match (original, mke2fs) {
            (Some(original), _) => disk::copy(&original, &path),
            (None, Some(mke2fs)) => disk::format(&mke2fs, &path, size_bytes),
            (None, None) => {
                Err(Error::Unsupported("a disk upper needs mke2fs, from e2fsprogs".into()))
            }
        });
        match made.await {
            Ok(()) => Ok(Some(claim)),
            Err(error) => claim.remove().await.and(Err(error)),
        }
    }
}

/// Covers what makes the sandbox. A retry may bring fresh credentials.
fn hash(CreateSandboxRequest { spec, files, .. }: &CreateSandboxRequest) -> Bytes {
    let essence = CreateSandboxRequest {
        spec: spec.clone(),
        files: files.clone(),
        ..CreateSandboxRequest::default()
    };
    Sha256::digest(essence.encode_to_vec()).to_vec().into()
}

//! Reaching a sandbox that exists: its supervisor if it runs, and else its files.

use lamina_blobstore::Tenant;
use lamina_proto::{
    inner::v1::supervisor_service_client::SupervisorServiceClient,
    v1::{CachedBlob, ExtendSandboxRequest, Sandbox, SandboxUsage, sandbox::State, upper},
};
use tonic::transport::Channel;

use super::{disk, layout::Layout, spec};
use crate::{
    error::{Error, Result},
    host::Core,
    image::cached_blob,
    state::{CONTROL_SOCKET, DISK, Record},
    task::blocking,
};

impl Core {
    /// A connection to the sandbox's supervisor, and through it to the guest. Each call makes its
    /// own, which costs microseconds and leaves the host with nothing to keep per sandbox.
    pub(crate) fn connect(&self, record: &Record) -> Channel {
        lamina_service::connect(&self.sandboxes.folder(&record.id).join(CONTROL_SOCKET))
    }

    /// The sandbox, once any boot that is under way has ended.
    pub(crate) async fn booted(&self, tenant: &Tenant, sandbox: &str) -> Result<Record> {
        let record = self.sandboxes.find(tenant, sandbox).await?;
        if !record.is_starting() {
            return Ok(record);
        }
        let booted = self.sandboxes.wait_while(&record.id, Record::is_starting).await?;
        booted.ok_or_else(|| Error::SandboxNotFound(sandbox.into()))
    }

    pub(crate) async fn running(&self, tenant: &Tenant, sandbox: &str) -> Result<Record> {
        let record = self.booted(tenant, sandbox).await?;
        if record.state() == State::Running {
            Ok(record)
        } else {
            Err(Error::NotRunning(sandbox.into()))
        }
    }

    pub(crate) async fn connect_running(&self, tenant: &Tenant, sandbox: &str) -> Result<Channel> {
        Ok(self.connect(&self.running(tenant, sandbox).await?))
    }

    pub(crate) async fn inspect(&self, tenant: &Tenant, sandbox: &str) -> Result<Sandbox> {
        let record = self.sandboxes.find(tenant, sandbox).await?;
        let mut blobs: Vec<CachedBlob> = Vec::new();
        for blob in Layout::of(&record)?.blobs {
            blobs.push(cached_blob(self.cache.status(&blob).await?));
        }
        Ok(Sandbox { blobs, ..record.public() })
    }

    pub(crate) async fn usage(&self, tenant: &Tenant, sandbox: &str) -> Result<SandboxUsage> {
        let record = self.booted(tenant, sandbox).await?;
        let mut usage = SandboxUsage::default();
        if record.state() == State::Running {
            let mut supervisor = SupervisorServiceClient::new(self.connect(&record));
            usage = supervisor.get_usage(()).await.map_err(Error::guest)?.into_inner();
        }
        if let Some(upper::Kind::Disk(_)) = spec::upper(&record.spec) {
            let path = self.sandboxes.folder(&record.id).join(DISK);
            usage.upper_bytes = blocking(move || disk::allocated_bytes(&path)).await?;
        }
        Ok(usage)
    }

    pub(crate) async fn extend(
        &self,
        tenant: &Tenant,
        request: ExtendSandboxRequest,
    ) -> Result<Sandbox> {
        spec::check_span("lifetime", request.lifetime)?;
        spec::check_span("idle timeout", request.idle_timeout)?;
        let mut supervisor =
            SupervisorServiceClient::new(self.connect_running(tenant, &request.sandbox).await?);
        Ok(supervisor.extend(request).await.map_err(Error::guest)?.into_inner())
    }
}

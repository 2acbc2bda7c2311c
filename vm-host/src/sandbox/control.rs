//! Reaching a sandbox that exists: its supervisor if it runs, and else its files.

use lamina_blobstore::Tenant;
use lamina_proto::{
    inner::v1::{StopRequest, supervisor_service_client::SupervisorServiceClient},
    v1::{
        CachedBlob, ExtendSandboxRequest, Sandbox, SandboxUsage, StopSandboxRequest,
        sandbox::State, upper,
    },
};
use tonic::transport::Channel;

use super::{disk, layout::Layout, spec};
use crate::{
    error::{Error, Result},
    host::Core,
    state::{CONTROL_SOCKET, DISK, Record},
    task::blocking,
};

/// A supervisor that does not answer is given this many tries to turn out to be exiting.
const STOP_TRIES: usize = 100;
const STOP_RETRY: std::time::Duration = std::time::Duration::from_millis(100);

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
            blobs.push(crate::api::cached_blob(self.cache.status(&blob).await?));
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

    pub(crate) async fn stop(
        &self,
        tenant: &Tenant,
        request: StopSandboxRequest,
    ) -> Result<Sandbox> {
        let grace = request.grace.or(spec::DEFAULT_GRACE.try_into().ok());
        if spec::duration(grace).is_none() {
            return Err(Error::Invalid("the grace cannot be negative".into()));
        }
        let mut record = self.booted(tenant, &request.sandbox).await?;
        match self.halt(&record, StopRequest { grace }).await? {
            Some(stopped) => record = stopped,
            None => record.status.set_state(State::Deleted),
        }
        Ok(record.public())
    }

    pub(crate) async fn delete(&self, tenant: &Tenant, sandbox: &str, force: bool) -> Result<()> {
        let deleted = self.remove(tenant, sandbox, force).await;
        // A tethered sandbox whose supervisor was killed is not found, but has left files.
        self.sweep().await?;
        deleted
    }

    async fn remove(&self, tenant: &Tenant, sandbox: &str, force: bool) -> Result<()> {
        let record = self.booted(tenant, sandbox).await?;
        if force {
            self.halt(&record, StopRequest { grace: None }).await?;
        }
        match self.sandboxes.claim(&record.id).await {
            Ok((claim, _)) => claim.remove().await?,
            Err(Error::SandboxNotFound(_)) => {}
            Err(error) => return Err(error),
        }
        self.release_images(&record).await;
        Ok(())
    }

    /// Ends the run that `record` describes. Returns the sandbox after it, unless that is gone.
    async fn halt(&self, record: &Record, request: StopRequest) -> Result<Option<Record>> {
        let mut tries = 0;
        while self.sandboxes.read(&record.id).await?.is_some_and(|now| now.is_in_run_of(record)) {
            match SupervisorServiceClient::new(self.connect(record)).stop(request).await {
                Ok(_) => break,
                Err(status) if tries == STOP_TRIES => return Err(Error::guest(status)),
                Err(_) => tokio::time::sleep(STOP_RETRY).await,
            }
            tries += 1;
        }
        self.settle(record).await
    }

    /// Waits until the run that `record` describes has ended, and its cause is on record.
    pub(crate) async fn settle(&self, record: &Record) -> Result<Option<Record>> {
        self.sandboxes.wait_while(&record.id, |now| now.is_in_run_of(record)).await
    }
}

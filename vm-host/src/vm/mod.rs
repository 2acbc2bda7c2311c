//! One running VM: its VMM, the processes beside it, and the channel to its agent.

mod child;
mod console;
mod crosvm;
mod initramfs;
mod pack;
mod qemu;
mod share;

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

use lamina_proto::channel::GREETING;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, net::UnixListener};
use tonic::transport::Channel;

use self::{child::Child, pack::Pack};
pub(crate) use self::{console::Console, share::Share};
use crate::{
    error::{Context, Error, Result},
    task::blocking,
};

/// Sockets are named relative to the sandbox's folder, where the VMM runs. That keeps the home's
/// path, which may be long or hold commas, out of the VMM's option syntax.
const AGENT_SOCKET: &str = "agent.sock";

/// What the guest spends on a page structure for each page of the pack.
const PACK_BYTES_PER_RAM_BYTE: u64 = 64;

/// A guest that panics reboots, and either VMM then exits.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 reboot=t no_timer_check";

/// A VMM and how it runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Vmm {
    Crosvm { program: PathBuf },
    Qemu { program: PathBuf, kvm: bool },
}

impl Vmm {
    pub fn emulates(&self) -> bool {
        matches!(self, Self::Qemu { kvm: false, .. })
    }

    fn command(&self, devices: &Devices<'_>) -> Result<Command> {
        match self {
            Self::Crosvm { program } => crosvm::command(program, devices),
            Self::Qemu { program, kvm } => Ok(qemu::command(program, *kvm, devices)),
        }
    }
}

/// What a VM is made of, apart from its network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hardware {
    pub vmm: Vmm,
    pub kernel: PathBuf,
    pub vcpus: u32,
    pub memory_bytes: u64,
    /// The size of each blob of the pack, in order.
    pub blob_sizes: Vec<u64>,
    /// The name of a raw disk in the sandbox's folder.
    pub disk: Option<String>,
    pub shares: Vec<Share>,
}

/// A VM's network card.
pub(crate) enum Nic<'a> {
    None,
    Tap(&'a lamina_net::Link),
    User,
}

/// What a back end turns into a command line.
struct Devices<'a> {
    hardware: &'a Hardware,
    folder: &'a Path,
    memory_mib: u64,
    initramfs: String,
    pmem: String,
    pmem_bytes: u64,
    nic: &'a Nic<'a>,
}

/// Dropping this kills the VM.
pub(crate) struct Vm {
    vmm: Child,
    share_servers: Vec<Child>,
    pack: pack::Layout,
    agent: UnixListener,
}

impl Vm {
    /// Starts the VMM in `folder`, with all that it and its helpers print going to `console`.
    pub async fn spawn(
        hardware: &Hardware,
        blobs: &[PathBuf],
        nic: &Nic<'_>,
        folder: &Path,
        console: &Console,
    ) -> Result<Self> {
        let blobs: Vec<_> = blobs.iter().cloned().zip(hardware.blob_sizes.clone()).collect();
        let (pack, initramfs) =
            blocking(move || Ok((Pack::open(&blobs)?, initramfs::build()?))).await?;
        let agent = crate::state::listen(&folder.join(AGENT_SOCKET)).await?;
        let mut share_servers = Vec::new();
        for share in &hardware.shares {
            share_servers.push(share.serve(folder, console).await?);
        }

        let memory_bytes = hardware.memory_bytes + pack.size() / PACK_BYTES_PER_RAM_BYTE;
        let devices = Devices {
            hardware,
            folder,
            memory_mib: memory_bytes.div_ceil(1 << 20).next_multiple_of(2),
            initramfs: child::inherited_path(&initramfs),
            pmem: pack.placeholder_path(),
            pmem_bytes: pack.size(),
            nic,
        };
        let mut command = hardware.vmm.command(&devices)?;
        command.envs(pack.environment());
        // The firewall's rules last while the lease is open, so no guest outlives them.
        let tap =
            if let Nic::Tap(link) = nic { vec![link.tap(), link.lease()] } else { Vec::new() };
        let inherited: Vec<_> = pack.descriptors().chain([initramfs.as_fd()]).chain(tap).collect();
        let vmm = Child::spawn(command, folder, console, &inherited)?;
        Ok(Self { vmm, share_servers, pack: pack.into_layout(), agent })
    }

    pub fn pid(&self) -> u32 {
        self.vmm.pid()
    }

    /// Waits for the agent, and checks that the guest will find the blobs in its device.
    pub async fn connect(&mut self) -> Result<Channel> {
        let greeted = async {
            let (mut stream, _) = self.agent.accept().await?;
            let mut greeting = [0; GREETING.len()];
            stream.read_exact(&mut greeting).await?;
            std::io::Result::Ok((stream, greeting))
        };
        // A broken channel means that the VMM is going down, and its status says more.
        let (stream, greeting) = tokio::select! {
            Ok(greeted) = greeted => greeted,
            status = self.vmm.wait() => return Err(Error::Boot(format!("the VMM ended early ({})", status?))),
        };
        if greeting != GREETING {
            return Err(Error::Boot(format!(
                "the guest's greeting was \"{}\"",
                greeting.escape_ascii()
            )));
        }
        let maps = format!("/proc/{}/maps", self.pid());
        let maps = tokio::fs::read(&maps).await.doing(|| format!("read {maps}"))?;
        self.pack.check(&String::from_utf8_lossy(&maps))?;
        Ok(lamina_service::connect_over(stream))
    }

    /// Waits until the VMM exits by itself.
    pub async fn exited(&mut self) -> Result<ExitStatus> {
        self.vmm.wait().await
    }

    /// Kills the VM, and waits until nothing of it can still write.
    pub async fn kill(self) {
        self.vmm.kill().await;
        for server in self.share_servers {
            server.kill().await;
        }
    }
}

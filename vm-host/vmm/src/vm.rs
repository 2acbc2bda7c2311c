//! A running VMM and its helpers.

use std::{
    fs::{self, Permissions},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use lamina_host_common::{Context, Error, Result, blocking, socket};
use lamina_proto::channel::GREETING;
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use crate::{
    backend::{AGENT_SOCKET, Devices, Event, Source, Vmm},
    child::{Child, Place},
    console::Console,
    crosvm::Crosvm,
    hardware::{Hardware, Nic, Origin, Program, Tap},
    initramfs::Initramfs,
    jail::{self, Jail},
    pack::{self, Remapper},
    parts::Parts,
    qemu::Qemu,
    share,
};

/// How long after a server's child its own end may come.
const SERVER_EXIT_DELAY: Duration = Duration::from_millis(100);

/// What has gone wrong with a VM, in words.
pub enum Failure {
    /// The guest is gone, or out of reach.
    Fatal(String),
    /// The guest runs, but whatever touches a shared folder hangs.
    Share(String),
}

/// Dropping this kills it.
pub struct Vm {
    process: Child,
    vmm: Box<dyn Vmm>,
    folder: PathBuf,
    share_servers: Vec<(PathBuf, share::Server)>,
    pack: pack::Layout,
    remapper: Arc<Remapper>,
    /// Of a guest that boots.
    initramfs: Option<Initramfs>,
    agent: UnixListener,
    /// Last, so that it is empty by the time that it is dropped.
    jail: Jail,
}

impl Vm {
    /// A VMM that exits closes its channel and ends its helpers first. Its status says more, and
    /// comes within this time.
    pub const EXIT_DELAY: Duration = Duration::from_secs(1);

    /// Starts the VMM in `folder`, with all that it and its helpers print going to `console`.
    pub async fn spawn(
        hardware: &Hardware,
        origin: &Origin,
        blobs: &[PathBuf],
        nic: &Nic<'_>,
        jail: &jail::Config,
        folder: &Path,
        console: &Console,
    ) -> Result<Self> {
        let agent = socket::listen(&folder.join(AGENT_SOCKET)).await?;
        let inputs = (hardware.clone(), origin.clone(), blobs.to_vec(), jail.clone());
        let owned = folder.to_owned();
        let Parts { pack, source, jail, empty_folder } = blocking(move || {
            let (hardware, origin, blobs, jail) = inputs;
            Parts::gather(&hardware, &origin, blobs, &jail, &owned)
        })
        .await?;
        let place = Place { folder, console, jail: &jail };
        let mut share_servers = Vec::new();
        for share in &hardware.shares {
            share_servers.push((share.path.clone(), share::Server::start(share, &place).await?));
        }
        let (vmm, control): (Box<dyn Vmm>, _) = match &hardware.vmm {
            Program::Qemu { .. } => Qemu::new(hardware, origin, folder)
                .await
                .map(|(it, far)| (Box::new(it) as _, far))?,
            Program::Crosvm { path } => {
                Crosvm::new(path, folder).await.map(|(it, far)| (Box::new(it) as _, far))?
            }
        };

        let devices = Devices {
            hardware,
            empty_folder,
            source: &source,
            pmem: pack.placeholder_path(),
            nic,
            control: control.as_fd(),
        };
        let mut command = vmm.command(&devices)?;
        command.envs(pack.environment());
        let mut inherited = Vec::from_iter(pack.descriptors().chain([control.as_fd()]));
        inherited.extend(vmm.descriptors());
        match &source {
            Source::Kernel { image, initramfs, .. } => {
                inherited.extend([image.as_fd(), initramfs.file().as_fd()]);
            }
            Source::Saved(folder) => inherited.push(folder.as_fd()),
        }
        if let Nic::Tap(Tap { device, lease, .. }) = nic {
            inherited.extend([*device].into_iter().chain(*lease));
        }
        let process = Child::spawn(command, &place, jail.user, &inherited)?;
        let initramfs = match source {
            Source::Kernel { initramfs, .. } => Some(initramfs),
            Source::Saved(_) => None,
        };
        let (pack, remapper) = pack.hand_over()?;
        Ok(Self {
            process,
            vmm,
            folder: folder.into(),
            share_servers,
            pack,
            remapper: remapper.into(),
            initramfs,
            agent,
            jail,
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Works once the VM is connected.
    pub fn remapper(&self) -> Arc<Remapper> {
        Arc::clone(&self.remapper)
    }

    /// Waits for the agent, and checks that the guest will find the blobs in its device.
    pub async fn connect(&mut self) -> Result<UnixStream> {
        let stream =
            if self.initramfs.is_some() { self.boot().await } else { self.restore().await }?;
        let maps = format!("/proc/{}/maps", self.pid());
        let maps = tokio::fs::read(&maps).await.doing(|| format!("read {maps}"))?;
        self.pack.check(&String::from_utf8_lossy(&maps))?;
        for (_, server) in &self.share_servers {
            server.check().await?;
        }
        Ok(stream)
    }

    async fn boot(&mut self) -> Result<UnixStream> {
        let greeted = async {
            let (mut stream, _) = self.agent.accept().await?;
            let mut greeting = [0; GREETING.len()];
            stream.read_exact(&mut greeting).await?;
            std::io::Result::Ok((stream, greeting))
        };
        // A broken channel means that the VMM is going down, and its status says more.
        let (stream, greeting) = tokio::select! {
            Ok(greeted) = greeted => greeted,
            status = self.process.wait() => return Err(ended_early(status?)),
            Event::Paused(why) = self.vmm.event() => return Err(Error::Boot(why)),
        };
        if greeting != GREETING {
            let greeting = greeting.escape_ascii();
            return Err(Error::Boot(format!("the guest's greeting was \"{greeting}\"")));
        }
        self.initramfs.iter().try_for_each(Initramfs::discard).map(|()| stream)
    }

    /// The agent has greeted the process that saved it.
    async fn restore(&mut self) -> Result<UnixStream> {
        let restored = async {
            self.vmm.restore().await?;
            Ok(self.agent.accept().await.doing(|| "accept the agent's channel")?.0)
        };
        tokio::select! {
            restored = restored => restored,
            status = self.process.wait() => Err(ended_early(status?)),
        }
    }

    /// Stops the guest, and begins to save the VM in the new folder `name`, within the one that it
    /// runs in. Nothing may be on its way to the agent: QEMU would write that into a stopped guest.
    pub async fn save(&mut self, name: &str) -> Result<()> {
        let folder = self.folder.join(name);
        blocking(move || {
            let create = fs::create_dir(&folder);
            create
                .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o755)))
                .at("create", &folder)
        })
        .await?;
        self.vmm.save(name, self.process.pid(), self.jail.user).await
    }

    /// Completes that folder, whether or not the guest runs again. What has not changed since the VM
    /// was restored or last saved is linked from the folder `earlier`, if it is there.
    pub async fn finish_save(&mut self, name: &str, earlier: &str) -> Result<()> {
        self.vmm.finish_save(name, earlier, self.jail.user).await
    }

    /// Lets go of the files of a save that will not be finished.
    pub fn abandon_save(&mut self) {
        self.vmm.abandon_save();
    }

    /// Lets the guest go on after a save, whether or not that has worked.
    pub async fn resume(&mut self) -> Result<()> {
        self.vmm.resume().await
    }

    /// Waits until the guest cannot go on as it should. A failure of a share counts only `with_shares`.
    pub async fn failure(&mut self, with_shares: bool) -> Result<Failure> {
        let share_failure = async {
            let (why, _) = server_end(&mut self.share_servers).await?;
            sleep(Self::EXIT_DELAY).await;
            Ok(Failure::Share(why))
        };
        let status = tokio::select! {
            status = self.process.wait() => status?,
            Event::Paused(why) = self.vmm.event() => return Ok(Failure::Fatal(why)),
            failure = share_failure, if with_shares => return failure,
        };
        // crosvm exits when a server does.
        let server = timeout(SERVER_EXIT_DELAY, server_end(&mut self.share_servers)).await;
        Ok(Failure::Fatal(match server {
            Ok(Ok((why, theirs))) if status.code().is_some() && !theirs.success() => {
                format!("{why}, and the VMM with it")
            }
            _ => format!("the VMM ended ({status})"),
        }))
    }

    /// Kills the VM, and waits until nothing of it can still write.
    pub async fn kill(self) {
        self.process.kill().await;
        for (_, server) in self.share_servers {
            server.kill().await;
        }
    }
}

fn ended_early(status: ExitStatus) -> Error {
    Error::Boot(format!("the VMM ended early ({status})"))
}

/// Waits for the first of `servers` to end, and says so in words.
async fn server_end(servers: &mut [(PathBuf, share::Server)]) -> Result<(String, ExitStatus)> {
    let ends = servers.iter_mut().map(async |(folder, server)| {
        let status = server.wait().await?;
        Ok((format!("the virtiofsd of {} ended ({status})", folder.display()), status))
    });
    match FuturesUnordered::from_iter(ends).next().await {
        Some(end) => end,
        None => std::future::pending().await,
    }
}

//! Finds the fault server, or starts one.

use std::{
    env,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use lamina_blobstore::Location;
use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};
use serde::{Deserialize, Serialize};

use crate::{
    Cache, Config, Error, Result, blob_file::locked, entry::faults_folder, error::if_found,
};

/// The first argument of a fault server. The second is its settings, and its input is its listener.
pub(crate) const HELPER_ARGUMENT: &str = "__fault-server";
const BACKLOG: i32 = 1024;
const MAX_LOG_SIZE: u64 = 1 << 20;

/// All that a fault server is told, apart from the AWS variables that it inherits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub cache: PathBuf,
    pub store: Location,
    pub config: Config,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Launcher {
    /// Named by its path, so that a server that is started after an upgrade is the new one.
    program: PathBuf,
    /// Hosts that share a cache share a server only if it would serve them alike.
    name: String,
    pub settings: Settings,
}

impl Launcher {
    pub fn new(cache: &Cache) -> Result<Self> {
        let (store, config) = (cache.store.location().clone(), cache.config.clone());
        let settings = Settings { cache: cache.folder.to_path_buf(), store, config };
        // A server that was started before keys were rotated must not serve those who have new ones.
        let mut aws = Vec::from_iter(env::vars_os());
        aws.retain(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_"));
        aws.sort();
        let identity = serde_json::to_vec(&(&settings, aws)).map_err(Error::server)?;
        let name = blake3::hash(&identity).to_hex()[..16].to_owned();
        let program = env::current_exe().map_err(Error::server)?;
        let replaced = program.to_str().and_then(|path| path.strip_suffix(" (deleted)"));
        Ok(Self { program: replaced.map_or(program.clone(), PathBuf::from), name, settings })
    }

    pub fn log(&self) -> PathBuf {
        faults_folder(&self.settings.cache).join(format!("{}.log", self.name))
    }

    /// A connection to the server. Blocks while another process starts one.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let folder = faults_folder(&self.settings.cache);
        fs::create_dir_all(&folder)?;
        let folder = locked(&folder)?;
        // The cache's own path may be longer than an address holds.
        let path = format!("/proc/self/fd/{}/{}.sock", folder.as_raw_fd(), self.name);
        let address = SocketAddrUnix::new(&path)?;
        let client = socket()?;
        match net::connect(&client, &address) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => {}
            other => return Ok(other.map(|()| client)?),
        }

        if_found(fs::remove_file(&path))?;
        let listener = socket()?;
        net::bind(&listener, &address)?;
        net::listen(&listener, BACKLOG)?;
        net::connect(&client, &address)?;
        self.spawn(listener).map(|()| client)
    }

    fn spawn(&self, listener: OwnedFd) -> io::Result<()> {
        let log = File::options().create(true).append(true).open(self.log())?;
        if log.metadata()?.len() > MAX_LOG_SIZE {
            log.set_len(0)?;
        }
        let program =
            if self.program.exists() { &self.program } else { Path::new("/proc/self/exe") };
        let mut command = Command::new(program);
        command.arg(HELPER_ARGUMENT).arg(serde_json::to_string(&self.settings)?);
        command.stdin(listener).stdout(Stdio::null()).stderr(log).process_group(0);
        let mut server = command.current_dir("/").spawn()?;
        std::thread::Builder::new().name("reaper".into()).spawn(move || server.wait()).map(drop)
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

//! A host folder that a guest mounts over virtio-fs, served by its own jailed virtiofsd.

use std::{
    os::fd::{AsFd, AsRawFd},
    path::{Path, PathBuf},
    process::Command,
};

use serde::{Deserialize, Serialize};

use super::{Console, child::Child};
use crate::error::{Context, Result};

/// A guest's `trusted.*` and `security.*` xattrs are kept as `user.virtiofs.*`. Overlayfs needs the
/// first, and neither may mean anything to the host.
const XATTR_MAP: &str = concat!(
    "/prefix/all/trusted./user.virtiofs./",
    "/prefix/all/security./user.virtiofs./",
    "/bad/server//trusted./",
    "/bad/server//security./",
    "/bad/client/user.virtiofs.//",
    "/ok/all///",
);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Share {
    pub virtiofsd: PathBuf,
    /// The name that the guest mounts it by. The host picks it.
    pub tag: String,
    pub folder: PathBuf,
    pub read_only: bool,
    /// Nothing else changes the folder meanwhile, so the guest may cache all of it.
    pub exclusive: bool,
}

impl Share {
    pub(super) fn socket(&self) -> String {
        format!("{}.sock", self.tag)
    }

    /// The socket listens before the server starts, so the VMM never has to wait and retry.
    pub(super) async fn serve(&self, sandbox: &Path, console: &Console) -> Result<Child> {
        let listener = crate::state::listen(&sandbox.join(self.socket())).await?.into_std();
        let listener = listener
            .and_then(|listener| listener.set_nonblocking(false).map(|()| listener))
            .doing(|| "prepare virtiofsd's socket")?;

        let mut command = Command::new(&self.virtiofsd);
        command.arg("--shared-dir").arg(&self.folder);
        command.args(["--fd", &listener.as_raw_fd().to_string(), "--tag", &self.tag]);
        command.args([
            "--sandbox=namespace",
            "--modcaps=-mknod",
            "--log-level=error",
            "--xattrmap",
            XATTR_MAP,
        ]);
        command.arg(if self.exclusive { "--cache=always" } else { "--cache=auto" });
        if self.read_only {
            command.arg("--readonly");
        }
        Child::spawn(command, sandbox, console, &[listener.as_fd()])
    }
}

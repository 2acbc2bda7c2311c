//! /etc/hostname, /etc/hosts and /etc/resolv.conf.
//!
//! As in Docker, each is a mount of a file outside the root. So it can be written, covers a
//! dangling link, is made anew at each start, and never reaches the upper.

use std::{fs, path::Path};

use lamina_proto::inner::v1::{BootRequest, boot_request::Interface};

use super::mount::Mount;
use crate::{
    error::{Context, Result},
    upper::Upper,
};

pub struct Files(Vec<(&'static str, Mount)>);

impl Files {
    /// Writes the files in the initramfs.
    pub fn write(request: &BootRequest) -> Result<Self> {
        let offline = Interface::default();
        let interface = request.interface.as_ref().unwrap_or(&offline);
        let contents = [
            ("hostname", format!("{}\n", request.hostname)),
            ("hosts", hosts(&request.hostname, &interface.addresses)),
            (
                "resolv.conf",
                interface
                    .nameservers
                    .iter()
                    .map(|server| format!("nameserver {server}\n"))
                    .collect(),
            ),
        ];
        let mounts = contents.into_iter().map(|(name, content)| {
            let path = Path::new("/").join(name);
            fs::write(&path, content).at(&path)?;
            Ok((name, Mount::bind(&path)?))
        });
        mounts.collect::<Result<_>>().map(Self)
    }

    /// Mounts them in the new root, except where the image has a folder of that name.
    pub fn attach(self, upper: &Upper) -> Result<()> {
        for (name, mount) in self.0 {
            let path = Path::new("/etc").join(name);
            match fs::symlink_metadata(&path) {
                Ok(existing) if existing.is_dir() => {}
                Ok(_) => mount.attach(&path)?,
                Err(_) => mount.attach(&upper.make_file_mount_point(&path)?)?,
            }
        }
        Ok(())
    }
}

fn hosts(hostname: &str, addresses: &[String]) -> String {
    let own =
        addresses.first().and_then(|address| address.split('/').next()).unwrap_or("127.0.1.1");
    format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n{own}\t{hostname}\n")
}

//! What must be opened or made before a VMM starts. A jailed one can reach nothing else.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use super::{
    AGENT_SOCKET, Hardware, child::memory_file, initramfs::Initramfs, memory_bytes, pack::Pack, tsc,
};
use crate::{
    error::{Context, Result},
    jail::{self, Jail},
    state::EMPTY_FOLDER,
};

/// What a VMM and its device servers may take beyond the guest's own.
const EXTRA_BYTES: u64 = 512 << 20;
const EXTRA_CPUS: u32 = 1;

/// For a VMM whose user may not enter the host's home.
const PUBLIC_EMPTY_FOLDER: &str = "/run/lamina-empty";

pub(super) struct Parts {
    pub pack: Pack,
    pub kernel: File,
    pub initramfs: Initramfs,
    pub jail: Jail,
    pub empty_folder: PathBuf,
    pub tsc_khz: Option<u64>,
}

impl Parts {
    /// This blocks.
    pub fn gather(
        hardware: &Hardware,
        blobs: Vec<PathBuf>,
        jail: &jail::Config,
        folder: &Path,
    ) -> Result<Self> {
        let pack = Pack::open(&Vec::from_iter(blobs.into_iter().zip(hardware.blob_sizes.clone())))?;
        // The first VM to read a page of a blob is charged for it.
        let charged = memory_bytes(hardware.memory_bytes, pack.size()) + pack.size();
        let share =
            jail::Share { cpus: hardware.vcpus + EXTRA_CPUS, memory_bytes: charged + EXTRA_BYTES };
        let jail = jail.build(&share, !hardware.vmm.emulates(), folder)?;

        let mut empty_folder = folder.join(EMPTY_FOLDER);
        if let Some(user) = &jail.user {
            for name in [AGENT_SOCKET].into_iter().chain(hardware.disk.as_deref()) {
                user.give(&folder.join(name))?;
            }
            if matches!(hardware.vmm, super::Vmm::Crosvm { .. }) {
                empty_folder = PUBLIC_EMPTY_FOLDER.into();
                fs::create_dir_all(&empty_folder)
                    .and_then(|()| {
                        fs::set_permissions(&empty_folder, fs::Permissions::from_mode(0o555))
                    })
                    .at("create", &empty_folder)?;
            }
        }
        let kernel = open_for_anyone(&hardware.kernel)?;
        let tsc_khz = hardware.vmm.emulates().then(tsc::measure_khz).flatten();
        Ok(Self { pack, kernel, initramfs: Initramfs::build()?, jail, empty_folder, tsc_khz })
    }
}

/// A VMM opens what it inherits anew, which the file's mode must allow.
fn open_for_anyone(path: &Path) -> Result<File> {
    if path.metadata().at("inspect", path)?.mode() & 0o004 != 0 {
        File::open(path).at("open", path)
    } else {
        memory_file("lamina-kernel", &[&fs::read(path).at("read", path)?])
    }
}

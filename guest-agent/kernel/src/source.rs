//! Kernel source tarballs and their versions.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

/// The first release whose overlayfs takes `lowerdir+`.
pub const OLDEST: Version = Version(6, 8, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Reads a name such as `linux-source-6.12.tar.xz`.
    fn of_package(tarball: &Path) -> Option<Self> {
        let (version, _) =
            tarball.file_name()?.to_str()?.strip_prefix("linux-source-")?.split_once(".tar")?;
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        Some(Self(numbers.next()??, numbers.next()??, numbers.next().unwrap_or(Some(0))?))
    }

    /// Reads the top Makefile of a source tree.
    pub fn of_makefile(makefile: &str) -> Option<Self> {
        let number = |prefix| {
            makefile.lines().find_map(|line| line.strip_prefix(prefix))?.trim().parse().ok()
        };
        Some(Self(number("VERSION =")?, number("PATCHLEVEL =")?, number("SUBLEVEL =")?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The newest usable tarball that a linux-source package has put in `folder`.
pub fn newest_in(folder: &Path) -> Option<PathBuf> {
    let files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let (version, tarball) =
        files.filter_map(|file| Some((Version::of_package(&file)?, file))).max()?;
    (version >= OLDEST).then_some(tarball)
}

//! A file system of the test's own under a home. It needs root.

use super::{Home, Program};

/// Dropping it unmounts the file system.
pub struct Mounted(String);

impl Home {
    /// Runs `mount ARGS HOME`, before the home's first use.
    pub fn mount(&self, args: &[&str]) -> Mounted {
        let folder = self.path().display().to_string();
        Program::new("mount", &["--mkdir"]).args(args).args(&[&folder]).ok();
        Mounted(folder)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        Program::new("umount", &["--lazy", &self.0]).ok();
    }
}

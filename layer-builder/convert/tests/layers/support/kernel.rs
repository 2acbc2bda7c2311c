//! Has this machine's kernel mount images, in a mount namespace that ends with the test.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::Blob;

/// Mounts the images that it is given, topmost first, and holds them until its input closes.
const SCRIPT: &str = r#"
mkdir root empty
for image; do
    mkdir "$image.mount"
    mount -t erofs -o ro,loop "$image" "$image.mount"
    lower="$lower$image.mount:"
done
mount -t overlay -o "lowerdir=${lower}empty" overlay root
echo mounted
cat
"#;

pub struct Mounts {
    holder: Child,
    folder: TempDir,
}

impl Mounts {
    /// `images` are given lowest first.
    pub fn new(images: &[&[u8]]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (index, image) in images.iter().enumerate() {
            fs::write(folder.path().join(index.to_string()), image).unwrap();
        }
        let mut holder = Command::new("unshare")
            .args(["--mount", "--propagation=private", "sh", "-ec", SCRIPT, "sh"])
            .args((0..images.len()).rev().map(|index| index.to_string()))
            .current_dir(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let mounts = Self { holder, folder };
        assert!(line.is_some(), "cannot mount; this takes root, EROFS and overlayfs");
        mounts
    }

    /// Stacks layers as a host does, leaving out those below an opaque root.
    pub fn stacked(blobs: &[Blob]) -> Self {
        let lowest = blobs.iter().rposition(|blob| blob.converted.opaque_root).unwrap_or(0);
        Self::new(&blobs[lowest..].iter().map(|blob| &blob.bytes[..]).collect::<Vec<_>>())
    }

    pub fn overlay(&self) -> PathBuf {
        self.path("root")
    }

    /// The lowest image, by itself.
    pub fn image(&self) -> PathBuf {
        self.path("0.mount")
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.id(), self.folder.path().display()).into()
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        // Closes the holder's input first.
        self.holder.wait().unwrap();
    }
}

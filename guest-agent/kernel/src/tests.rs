//! A real build takes minutes, so these drive tar and make over a source tree of one Makefile.

use std::{fs, process::Command, sync::mpsc, thread};

use tempfile::TempDir;

use super::*;

/// A release that needs none of our patches.
const UNPATCHED: u32 = 15;
const KEEP_ALL: &str = "cp $(KCONFIG_ALLCONFIG) .config";

struct Fixture(TempDir);

impl Fixture {
    fn new(patch_level: u32, configure: &str, compile: &str) -> Self {
        let root = TempDir::new().unwrap();
        let rules = format!("allnoconfig:\n\t{configure}\nvmlinux:\n\t{compile}\n");
        fs::create_dir(root.path().join("linux")).unwrap();
        fs::write(
            root.path().join("linux/Makefile"),
            format!("VERSION = 6\nPATCHLEVEL = {patch_level}\nSUBLEVEL = 0\n{rules}"),
        )
        .unwrap();
        assert!(
            Command::new("tar")
                .args(["-cf", "linux.tar", "linux"])
                .current_dir(&root)
                .status()
                .unwrap()
                .success()
        );
        Self(root)
    }

    fn cache(&self) -> PathBuf {
        self.0.path().join("cache")
    }

    fn build(&self) -> Result<PathBuf, Error> {
        let tarball = self.0.path().join("linux.tar");
        build::in_folder(&self.cache(), Architecture::X86_64, Some(&tarball), |_| {})
    }
}

#[test]
fn a_build_leaves_the_kernel_and_no_source() {
    let fixture = Fixture::new(UNPATCHED, KEEP_ALL, "echo kernel > vmlinux");
    fs::create_dir_all(fixture.cache().join("source/left-by-a-killed-build")).unwrap();
    assert_eq!(fs::read_to_string(fixture.build().unwrap()).unwrap(), "kernel\n");
    assert!(!fixture.cache().join("source").exists());
}

#[test]
fn a_failed_build_shows_its_log_and_leaves_no_kernel() {
    let fixture =
        Fixture::new(UNPATCHED, KEEP_ALL, "@echo half > vmlinux; echo out of luck; false");
    let error = fixture.build().unwrap_err();
    assert!(error.to_string().contains("out of luck"), "{error}");
    assert!(!fixture.cache().join("vmlinux").exists());
}

#[test]
fn a_dropped_setting_is_named() {
    let error =
        Fixture::new(UNPATCHED, "grep -v FS_DAX $(KCONFIG_ALLCONFIG) > .config", "touch vmlinux")
            .build()
            .unwrap_err();
    assert_eq!(error.to_string(), "this kernel source does not honour CONFIG_FS_DAX=y");
}

#[test]
fn a_patch_that_does_not_apply_is_named() {
    let error = Fixture::new(8, KEEP_ALL, "touch vmlinux").build().unwrap_err().to_string();
    assert_eq!(
        error,
        "our patch dax-remote-write.patch does not apply to this source of Linux 6.8"
    );
}

#[test]
fn an_old_source_is_refused() {
    let error = Fixture::new(7, KEEP_ALL, "touch vmlinux").build().unwrap_err();
    assert_eq!(error.to_string(), "the source is Linux 6.7, and guests need 6.8 or later");
}

#[test]
fn a_second_builder_waits_and_takes_the_first_ones_kernel() {
    let cache = TempDir::new().unwrap();
    let lock = fs::File::create(cache.path().join("lock")).unwrap();
    lock.lock().unwrap();
    let (waiting, waits) = mpsc::channel();
    thread::scope(|scope| {
        let second = scope.spawn(|| {
            build::in_folder(cache.path(), Architecture::X86_64, None, move |step| {
                assert!(matches!(step, Step::Wait), "{step:?}");
                waiting.send(()).unwrap();
            })
        });
        waits.recv().unwrap();
        fs::write(cache.path().join("vmlinux"), "first").unwrap();
        lock.unlock().unwrap();
        assert_eq!(fs::read_to_string(second.join().unwrap().unwrap()).unwrap(), "first");
    });
}

#[test]
fn the_newest_usable_package_is_chosen() {
    let folder = TempDir::new().unwrap();
    let add = |name| fs::write(folder.path().join(name), "").unwrap();
    add("linux-source-6.1.tar.xz");
    add("linux-source-7.0");
    assert_eq!(source::newest_in(folder.path()), None);
    add("linux-source-6.8.0.tar.bz2");
    add("linux-source-6.12.tar.xz");
    assert_eq!(
        source::newest_in(folder.path()),
        Some(folder.path().join("linux-source-6.12.tar.xz"))
    );
}

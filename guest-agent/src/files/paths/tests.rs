use std::os::unix::fs::symlink;

use lamina_proto::Reason;
use rustix::fs::{CWD, Mode};

use super::*;

#[test]
fn links_are_followed_even_to_what_is_missing() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    fs::create_dir(root.join("etc")).unwrap();
    symlink("../run/./stub", root.join("etc/relative")).unwrap();
    symlink(root.join("etc"), root.join("absolute")).unwrap();
    symlink("loop", root.join("loop")).unwrap();

    assert_eq!(resolve(&root.join("absolute/relative/x")).unwrap(), root.join("run/stub/x"));
    assert_eq!(resolve(&root.join("etc/relative/..")).unwrap(), root.join("run"));
    assert_eq!(resolve(Path::new("/../..")).unwrap(), Path::new("/"));
    assert_eq!(resolve(&root.join("loop")).unwrap_err().raw_os_error(), Some(libc::ELOOP));
}

#[test]
fn only_regular_files_are_opened() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    rustix::fs::mkfifoat(CWD, &fifo, Mode::RWXU).unwrap();
    for path in [&fifo, folder.path(), Path::new("/dev/zero")] {
        assert_eq!(open_regular(path).unwrap_err().reason(), Reason::FileConflict);
    }
    assert_eq!(
        open_regular(&folder.path().join("none")).unwrap_err().reason(),
        Reason::FileNotFound
    );
}

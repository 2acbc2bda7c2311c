use std::os::unix::fs::symlink;

use lamina_proto::Reason;

use super::*;
use crate::files::testing::me;

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::ConnectionAborted.into())
    }
}

#[test]
fn a_failed_write_leaves_the_file_as_it_was_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("f");
    fs::write(&path, "old").unwrap();
    write_file(&path, None, me(), b"new".chain(Broken)).unwrap_err();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_write_goes_through_links_and_keeps_the_mode() {
    let folder = tempfile::tempdir().unwrap();
    let (link, file) = (folder.path().join("link"), folder.path().join("a/b/f"));
    symlink("a/b/f", &link).unwrap();
    write_file(&link, Some(0o751), me(), &b"one"[..]).unwrap();
    write_file(&link, None, me(), &b"two"[..]).unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read(&file).unwrap(), b"two");
    assert_eq!(fs::metadata(&file).unwrap().mode() & MODE_BITS, 0o751);
}

#[test]
fn what_is_not_a_file_is_not_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let reason = |name: &str, mode| {
        write_file(&folder.path().join(name), mode, me(), io::empty()).unwrap_err().reason()
    };
    fs::write(folder.path().join("f"), "").unwrap();
    assert_eq!(reason(".", None), Reason::FileConflict);
    assert_eq!(reason("new/", None), Reason::FileConflict);
    assert_eq!(reason("f/below", None), Reason::FileConflict);
    assert_eq!(reason("g", Some(0o100644)), Reason::InvalidRequest);
}

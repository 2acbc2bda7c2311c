//! Odd tars that are nonetheless in use.

use std::os::unix::ffi::OsStrExt;

use lamina_erofs::{Content, Device};

use crate::support::*;

fn one(entries: impl IntoIterator<Item = Entry>) -> Snapshot {
    root(&[tar(entries)])
}

fn xattr_names(node: &Node) -> Vec<&str> {
    node.xattrs.keys().map(|name| str::from_utf8(name).unwrap()).collect()
}

#[test]
fn empty_layers_are_empty_roots() {
    for layer in [vec![], vec![0; 512], vec![0; 1024], vec![0; 10240], gzip(&[])] {
        assert_eq!(root(&[layer]).paths(), "");
    }
}

#[test]
fn the_end_marker_and_last_padding_are_optional() {
    let layer = tar([file("f", "12345")]);
    for len in [517, 600, 1024, 1100, 1536] {
        assert_eq!(root(&[layer[..len].to_vec()]).text("f"), "12345");
    }
}

#[test]
fn no_name_or_link_leaves_the_root() {
    let tree = one([
        folder("/").mode(0o700),
        file("/a", "1"),
        file("../../b", "2"),
        file(".//x/../c", "3"),
        symlink("up", "../../.."),
        file("up/d", "4"),
        symlink("sub/abs", "/missing/../etc"),
        file("sub/abs/e", "5"),
        hardlink("f", "../up/a"),
    ]);
    assert_eq!(tree.paths(), "a b c d etc etc/e f sub sub/abs up");
    assert_eq!((tree.get("").permissions, tree.get("f").links), (0o700, 2));
}

#[test]
fn names_and_targets_are_bytes() {
    let tree = one([symlink(b"a\xe4\n", b"\xff").pax(b"SCHILY.xattr.security.\xe4", "v")]);
    let (path, node) = tree.0.last_key_value().unwrap();
    assert_eq!(
        (path.as_os_str().as_bytes(), &node.what),
        (&b"a\xe4\n"[..], &What::Symlink(vec![0xff]))
    );
    assert_eq!(node.xattrs[&b"security.\xe4"[..]], b"v");
}

#[test]
fn times_keep_their_sign_and_fraction() {
    for (text, expected) in [
        ("123.5", (123, 500_000_000)),
        ("1.0000000019", (1, 1)),
        ("-0.25", (-1, 750_000_000)),
        ("-7", (-7, 0)),
        ("", (MTIME, 0)),
    ] {
        assert_eq!(one([file("f", "").pax("mtime", text)]).get("f").mtime, expected, "{text}");
    }
}

#[test]
fn owners_have_32_bits() {
    let tree = one([
        file("pax", "").pax("uid", "4294967294").pax("gid", "4294967295"),
        file("base256", "").uid(3_000_000_000),
    ]);
    assert_eq!(tree.get("pax").owner, (4_294_967_294, 0));
    assert_eq!(tree.get("base256").owner, (3_000_000_000, 0));
}

#[test]
fn rare_entry_types_mean_what_their_writers_do() {
    let tree = one([
        entry(b'g', "pax_global_header", "16 comment=4f2a\n"),
        entry(b'V', "label", ""),
        entry(b'D', "dump/", "Yname\0\0"),
        file("v7/", ""),
        entry(b'7', "contiguous", "x"),
        folder("sized").with(|header| header.set_size(4096)),
        file("pax-size", "abc").with(|header| header.set_size(0)).pax("size", "3"),
        char_device("device", 4095, 1 << 19),
        hardlink("contiguous", "contiguous"),
    ]);
    assert_eq!(tree.paths(), "contiguous device dump pax-size sized v7");
    assert_eq!([&tree.get("dump").what, &tree.get("v7").what], [&What::Folder; 2]);
    assert_eq!((tree.text("contiguous"), tree.text("pax-size")), ("x", "abc"));
    let device = Content::CharDevice(Device::new(4095, 1 << 19).unwrap());
    assert_eq!(tree.get("device").what, What::Special(device));
}

#[test]
fn headers_of_old_writers_keep_their_whole_paths() {
    let prefixed = |name, magic: &[u8; 8]| {
        file(name, "").with(|header| {
            header.as_mut_bytes()[257..265].copy_from_slice(magic);
            header.as_mut_bytes()[345..348].copy_from_slice(b"usr");
        })
    };
    let tree = one([prefixed("old-go", b"ustar  \0"), prefixed("no-version", b"ustar\0\0\0")]);
    assert_eq!(tree.paths(), "usr usr/no-version usr/old-go");

    let mut signed = tar([file("é", "")]);
    signed[148..156].fill(b' ');
    let sum: i32 = signed.iter().map(|byte| i32::from(byte.cast_signed())).sum();
    signed[148..154].copy_from_slice(format!("{sum:06o}").as_bytes());
    assert_eq!(root(&[signed]).paths(), "é");
}

#[test]
fn xattr_values_may_hold_any_bytes_or_none() {
    let capability = [&[1, 0, 0, 2, 2, 0, b'\n', 0][..], &[0; 12]].concat();
    let tree = one([file("f", "").xattr("security.capability", &capability).xattr("user.e", "")]);
    assert_eq!(tree.get("f").xattrs.values().collect::<Vec<_>>(), [&capability, &vec![]]);
}

#[test]
fn xattrs_that_linux_would_refuse_are_dropped_with_a_warning() {
    let blob = Blob::of(&tar([
        file("a", "").xattr("com.apple.provenance", [1; 200_000]).xattr("user.kept", ""),
        file("b", "").xattr("com.apple.provenance", "").xattr("user.", ""),
        file("c", "").xattr("system.posix_acl_access", "junk"),
        file("d", "").pax("SCHILY.acl.access", "user::rw-,user:al:r--,group::-,mask::r,other::-"),
        file("e", "").xattr("security.capability", "junk"),
        symlink("s", "a").xattr("user.k", ""),
    ]));
    assert_eq!(
        blob.converted.warnings,
        [
            r#""d": dropped an ACL's rule for a name with no ID"#,
            r#""a" and 1 more: dropped the xattr "com.apple.provenance": Linux has no such namespace"#,
            r#""e": dropped the xattr "security.capability": it is not a valid set of capabilities"#,
            r#""c": dropped the xattr "system.posix_acl_access": it is not a valid ACL"#,
            r#""b": dropped the xattr "user.": its name is invalid"#,
            r#""s": dropped the xattr "user.k": this kind of file cannot have it"#,
        ]
    );
    assert_eq!(
        merged_tree(&[blob]).0.values().flat_map(xattr_names).collect::<Vec<_>>(),
        ["user.kept", "system.posix_acl_access"]
    );
}

#[test]
fn warnings_are_bounded() {
    let blob = Blob::of(&tar((0..100).map(|n| file("f", "").xattr(&format!("os2.{n}"), ""))));
    assert_eq!(blob.converted.warnings.len(), 21);
    assert_eq!(blob.converted.warnings[20], "and 80 more warnings");
}

#[test]
fn negative_owners_and_tiny_times_are_read() {
    let tree = one([
        file("pax", "").pax("uid", "-2").pax("gid", "-1").pax("mtime", "1e-05"),
        file("binary", "").with(|header| header.as_old_mut().uid = (-2_i64).to_be_bytes()),
    ]);
    assert_eq!((tree.get("pax").owner, tree.get("pax").mtime), ((u32::MAX - 1, 0), (0, 10_000)));
    assert_eq!(tree.get("binary").owner.0, u32::MAX - 1);
}

#[test]
fn an_acl_that_loses_a_name_still_keeps_the_group_out() {
    let acl = "user::rw-,user:al:rw-,group::---,mask::rw-,other::---";
    let tree = one([file("f", "").mode(0o660).pax("SCHILY.acl.access", acl)]);
    let rules = &tree.get("f").xattrs[&b"system.posix_acl_access"[..]][4..];
    let rules = Vec::from_iter(rules.chunks(8).map(|rule| (rule[0], rule[2])));
    assert_eq!(rules, [(0x01, 6), (0x04, 0), (0x10, 6), (0x20, 0)]);
}

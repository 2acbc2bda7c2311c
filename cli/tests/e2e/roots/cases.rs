//! Layers that a guest's kernel, and not only the converter, has to get right.

use std::fs;

use tar::EntryType;

use crate::support::{Image, Layer, Program};

/// `script`, run in the folder `name`, must print the words of `output`.
pub struct Case {
    pub name: &'static str,
    pub layers: Vec<Vec<u8>>,
    pub script: &'static str,
    pub output: &'static str,
}

fn case(
    name: &'static str,
    layers: impl IntoIterator<Item = impl Into<Vec<u8>>>,
    script: &'static str,
    output: &'static str,
) -> Case {
    Case { name, layers: layers.into_iter().map(Into::into).collect(), script, output }
}

/// Busybox, and this machine's `getfattr`.
pub fn base() -> Image {
    const GETFATTR: &str = "/usr/bin/getfattr";
    let libraries = Program::new("ldd", &[GETFATTR]).ok();
    let paths = libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([GETFATTR]);
    let add = |layer: Layer, path: &str| layer.program(&path[1..], fs::read(path).unwrap());
    Image::default().layer(paths.fold(Layer::busybox(), add))
}

pub fn all(merged: bool) -> Vec<Case> {
    [tar_forms(), xattrs(), stacking(), differences(merged)].into_iter().flatten().collect()
}

fn files(paths: &[&str]) -> Layer {
    paths.iter().fold(Layer::new(), |layer, path| layer.file(path, "x"))
}

/// Gives the next entry PAX records, whose lengths must have two digits.
fn pax(records: &[&str]) -> Layer {
    let lines: Vec<_> = records.iter().map(|text| format!("{} {text}\n", text.len() + 4)).collect();
    Layer::new().entry(EntryType::XHeader, "pax", lines.concat().as_bytes(), |_| {})
}

fn tar_forms() -> Vec<Case> {
    let lastlog = pax(&["GNU.sparse.size=300000000000", "GNU.sparse.map=0,4,299999999996,4"]);
    let zeros = [&b"a"[..], &[0; 300_000], b"z"].concat();
    let unended = Vec::from(Layer::new().file("cut/f", "12345"))[..517].to_vec();
    vec![
        case(
            "holes",
            [lastlog.file("holes/f", "rootlast")],
            "stat -c %s f; head -c 4 f; dd if=f bs=4 skip=74999999990 2>/dev/null | tr '\\0' .",
            "300000000000 root....................................last",
        ),
        case(
            "zeros",
            [Layer::new().file("zeros/f", zeros)],
            "wc -c <f; tr -d '\\0' <f; echo ! >>f; tr -d '\\0' <f",
            "300002 azaz!",
        ),
        case(
            "pax",
            [pax(&["uid=4294967294", "mtime=123.5"]).file("pax/f", "")],
            "stat -c '%u %y' f",
            "4294967294 1970-01-01 00:02:03.500000000 +0000",
        ),
        case(
            "links",
            [files(&["links/d/a"]).symlink("links/s", "d").hardlink("links/s/b", "/links/d/a")],
            "stat -c %h d/b; stat -c %i d/a d/b | uniq | wc -l",
            "2 1",
        ),
        case(
            "order",
            [files(&["order/-", "order/+", "order/é"])],
            "cat ./- + é ../order/./-",
            "xxxx",
        ),
        case("cut", [vec![], vec![0; 10240], unended], "cat f", "12345"),
    ]
}

fn xattrs() -> Vec<Case> {
    let capability = [&[1, 0, 0, 2, 2, 0, b'\n', 0][..], &[0; 12]].concat();
    let acl = "SCHILY.acl.access=user::rw-,user:1000:---,group::r--,mask::r--,other::r--";
    vec![
        case(
            "capability",
            [Layer::new().xattr("security.capability", &capability).file("capability/f", "")],
            // Renaming copies the file up, which must keep its xattrs.
            "mv f g; getfattr -e hex -n security.capability g | grep =",
            "security.capability=0x0100000202000a00000000000000000000000000",
        ),
        case(
            "namespaces",
            [pax(&[
                "SCHILY.xattr.user.overlay.origin=",
                "SCHILY.xattr.trusted.overlay.metacopy=",
                "SCHILY.xattr.trusted.a=",
                "SCHILY.xattr.com.apple.b=",
            ])
            .file("namespaces/f", "x")],
            "getfattr -m - . f | grep -v '^#'; cat f",
            "user.overlay.origin x",
        ),
        case(
            "acl",
            [pax(&[acl]).file("acl/f", "x").file("acl/g", "y")],
            "su app -c 'cat /acl/g /acl/f' 2>/dev/null",
            "y",
        ),
    ]
}

fn stacking() -> Vec<Case> {
    let deep = (0..126).map(|n| Layer::new().file(&format!("deep/{n}"), format!("{n}\n")));
    let repeated = || Layer::new().file("repeat/f", "again");
    vec![
        case("remove", [files(&["remove/a", "remove/b"]), files(&["remove/.wh.a"])], "ls -A", "b"),
        case("nothing", [files(&["nothing/.wh.gone", "nothing/f"])], "ls -A", "f"),
        case(
            "opaque",
            [files(&["opaque/old"]), files(&["opaque/new", "opaque/.wh..wh..opq"])],
            "ls -A",
            "new",
        ),
        case("again", [files(&["again/old"]), files(&["again/new", ".wh.again"])], "ls -A", "new"),
        case(
            "later",
            [files(&["later/old"]), files(&[".wh.later"]), files(&["later/new"])],
            "ls -A",
            "new",
        ),
        case(
            "hide",
            [Layer::new().folder("hide/d").symlink("hide/s", "d"), files(&["hide/s/f"])],
            "stat -c %F s; find . -type f",
            "directory ./s/f",
        ),
        case("repeat", [repeated(), files(&["repeat/f"]), repeated()], "cat f", "again"),
        case("deep", deep, "cat * | sort -u | wc -l; cat 0", "126 0"),
    ]
}

/// The two ways in which the roots differ.
fn differences(merged: bool) -> Vec<Case> {
    let shared = Layer::new().entry(EntryType::Directory, "parent", b"", |header| {
        header.set_mode(0o2770);
        header.set_uid(5);
    });
    let linked = files(&["count/a"]).hardlink("count/b", "count/a");
    let (parent, count) = if merged { ("2770:5", "1") } else { ("755:0", "2") };
    vec![
        case("parent", [shared, files(&["parent/f"])], "stat -c %a:%u .", parent),
        case("count", [linked, files(&["count/.wh.a"])], "stat -c %h b", count),
    ]
}

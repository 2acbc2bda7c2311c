//! A whole tree as plain values, whether it came from an image, a folder or the model.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use lamina_erofs::{BLOCK_SIZE, Content, Device, File, Tree};
use rustix::fs::{FileType, lgetxattr, llistxattr, major, minor};

/// By path from the root, which is `""`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot(pub BTreeMap<PathBuf, Node>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub what: What,
    pub permissions: u16,
    pub owner: (u32, u32),
    pub mtime: (i64, u32),
    /// Zero for a folder, whose count in an overlay depends on how many layers have it.
    pub links: u64,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum What {
    Folder,
    File(Vec<u8>),
    Symlink(Vec<u8>),
    /// A device or a FIFO.
    Special(Content),
}

impl Snapshot {
    /// Reads a merged image, the last `data_size` bytes of which are its layers.
    pub fn of_merged(image: &[u8], data_size: usize) -> Self {
        let (merged, data) = image.split_at(image.len() - data_size);
        let (tree, _) = lamina_erofs::read(&merged[..BLOCK_SIZE], &merged[BLOCK_SIZE..]).unwrap();
        let (mut found, mut links) = (Vec::new(), HashMap::new());
        let mut pending = vec![(PathBuf::new(), Tree::ROOT)];
        while let Some((path, id)) = pending.pop() {
            let children = tree[id].entries().into_iter().flatten();
            pending.extend(children.map(|(name, &id)| (path.join(OsStr::from_bytes(name)), id)));
            *links.entry(id).or_default() += u64::from(!tree[id].is_directory());
            found.push((path, id));
        }
        let node = |id| {
            let attributes = &tree[id].attributes;
            let xattrs = attributes.xattrs.iter();
            Node {
                what: match &tree[id].content {
                    Content::Directory(_) => What::Folder,
                    Content::File(file) => What::File(contents(file, data)),
                    Content::Symlink(target) => What::Symlink(target.to_vec()),
                    other => What::Special(other.clone()),
                },
                permissions: attributes.permissions,
                owner: (attributes.uid, attributes.gid),
                mtime: (attributes.mtime.seconds, attributes.mtime.nanoseconds),
                links: links[&id],
                xattrs: xattrs.map(|x| (x.name().to_vec(), x.value().to_vec())).collect(),
            }
        };
        Self(found.into_iter().map(|(path, id)| (path, node(id))).collect())
    }

    pub fn of_folder(root: &Path) -> Self {
        let mut nodes = BTreeMap::new();
        let mut pending = vec![PathBuf::new()];
        while let Some(path) = pending.pop() {
            let node = stat(&root.join(&path));
            if node.what == What::Folder {
                let entries = fs::read_dir(root.join(&path)).unwrap();
                pending.extend(entries.map(|entry| path.join(entry.unwrap().file_name())));
            }
            nodes.insert(path, node);
        }
        Self(nodes)
    }

    /// Every path but the root, with a space between.
    pub fn paths(&self) -> String {
        self.0.keys().skip(1).map(|path| path.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }

    pub fn get(&self, path: &str) -> &Node {
        self.0.get(Path::new(path)).unwrap_or_else(|| panic!("no {path} in {}", self.paths()))
    }

    pub fn text(&self, path: &str) -> &str {
        match &self.get(path).what {
            What::File(bytes) => str::from_utf8(bytes).unwrap(),
            other => panic!("{path} is {other:?}"),
        }
    }

    /// Like `assert_eq!`, but shows only the first difference.
    #[track_caller]
    pub fn assert_is(&self, expected: &Self, context: &str) {
        assert_eq!(self.paths(), expected.paths(), "{context}");
        for (got, expected) in self.0.iter().zip(&expected.0) {
            let short = |node: &Node| format!("{node:?}").replace(" 0,", "");
            let (path, got, expected) = (got.0, got.1, expected.1);
            assert!(
                got == expected,
                "{context}: {path:?}\n     got {:.600}\nexpected {:.600}",
                short(got),
                short(expected)
            );
        }
    }
}

fn contents(file: &File, data: &[u8]) -> Vec<u8> {
    let bytes = |blocks: u64| usize::try_from(blocks).unwrap() * BLOCK_SIZE;
    let size = usize::try_from(file.size).unwrap();
    let mut contents = vec![0; size.next_multiple_of(BLOCK_SIZE)];
    for extent in &file.extents {
        let stored = &data[bytes(extent.data_block)..][..bytes(extent.blocks)];
        contents[bytes(extent.file_block)..][..stored.len()].copy_from_slice(stored);
    }
    assert!(contents[size..].iter().all(|&byte| byte == 0), "a mapping would show these bytes");
    contents.truncate(size);
    contents
}

fn stat(path: &Path) -> Node {
    let stat = fs::symlink_metadata(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let device = || Device::new(major(stat.rdev()), minor(stat.rdev())).unwrap();
    let what = match FileType::from_raw_mode(stat.mode()) {
        FileType::Directory => What::Folder,
        FileType::RegularFile => What::File(fs::read(path).unwrap()),
        FileType::Symlink => {
            What::Symlink(fs::read_link(path).unwrap().into_os_string().into_vec())
        }
        FileType::CharacterDevice => What::Special(Content::CharDevice(device())),
        FileType::BlockDevice => What::Special(Content::BlockDevice(device())),
        FileType::Fifo => What::Special(Content::Fifo),
        other => panic!("{path:?} is {other:?}"),
    };
    let mut names = vec![0; 1 << 16];
    let len = llistxattr(path, &mut names[..]).unwrap();
    let names = names[..len].split(|&byte| byte == 0);
    // A host with SELinux labels every file.
    let xattrs = names.filter(|name| !matches!(*name, b"" | b"security.selinux")).map(|name| {
        let mut value = vec![0; 1 << 16];
        let len = lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_vec(), value[..len].to_vec())
    });
    Node {
        links: if what == What::Folder { 0 } else { stat.nlink() },
        what,
        permissions: (stat.mode() & 0o7777) as u16,
        owner: (stat.uid(), stat.gid()),
        mtime: (stat.mtime(), stat.mtime_nsec().try_into().unwrap()),
        xattrs: xattrs.collect(),
    }
}

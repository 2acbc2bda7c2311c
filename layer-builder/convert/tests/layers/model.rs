//! What applying layers means, said as plainly as possible: a map from paths to files.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::support::{Node, Snapshot, What};

#[derive(Clone, Debug)]
pub enum Change {
    Add(PathBuf, Node),
    Hardlink(PathBuf, PathBuf),
    Remove(PathBuf),
    Empty(PathBuf),
}

/// The names of a hardlinked file share one `Rc`.
#[derive(Clone)]
struct Files(BTreeMap<PathBuf, Rc<Node>>);

pub struct Model {
    merged: Files,
    stacked: Files,
}

impl Model {
    pub fn new() -> Self {
        Self { merged: Files::new(), stacked: Files::new() }
    }

    /// Applies a layer. Returns it without the changes that it could not validly hold.
    pub fn apply(&mut self, mut layer: Vec<Change>) -> Vec<Change> {
        let mut alone = Files::new();
        let mut additions = Vec::new();
        layer.retain(|change| {
            let addition = match change {
                Change::Add(path, node) => alone.locate(path).zip(Some(Rc::new(node.clone()))),
                Change::Hardlink(path, target) => alone.locate(path).zip(alone.non_folder(target)),
                Change::Remove(_) | Change::Empty(_) => return true,
            };
            let Some((path, node)) = addition else { return false };
            alone.put(&path, &node);
            additions.push((path, node));
            true
        });
        // The folder that a whiteout alone makes has tests of its own.
        layer.retain(|change| match change {
            Change::Remove(path) => alone.has_or_hides(path.parent().unwrap()),
            Change::Empty(path) => alone.has_or_hides(path),
            _ => true,
        });

        for files in [&mut self.merged, &mut self.stacked] {
            for change in &layer {
                match change {
                    Change::Remove(gone) => files.0.retain(|path, _| !path.starts_with(gone)),
                    Change::Empty(top) => files.0.retain(|p, _| p == top || !p.starts_with(top)),
                    _ => {}
                }
            }
            additions.iter().for_each(|(path, node)| files.put(path, node));
        }
        // An overlay shows each inode as its topmost layer has it, link count and all.
        self.stacked.0.extend(alone.snapshot().0.into_iter().map(|(p, node)| (p, Rc::new(node))));
        layer
    }

    pub fn merged(&self) -> Snapshot {
        self.merged.snapshot()
    }

    pub fn stacked(&self) -> Snapshot {
        Snapshot(self.stacked.0.iter().map(|(p, node)| (p.clone(), Node::clone(node))).collect())
    }
}

impl Files {
    fn new() -> Self {
        Self(BTreeMap::from([(PathBuf::new(), unlisted_folder())]))
    }

    fn what(&self, path: &Path) -> Option<&What> {
        self.0.get(path).map(|node| &node.what)
    }

    fn put(&mut self, path: &Path, node: &Rc<Node>) {
        if let Some(parent) = path.parent().filter(|p| self.what(p) != Some(&What::Folder)) {
            self.put(parent, &unlisted_folder());
        }
        if node.what != What::Folder {
            self.0.retain(|other, _| !other.starts_with(path));
        }
        self.0.insert(path.into(), node.clone());
    }

    /// `path` with no symlink among its parents. The model's symlinks are all absolute.
    fn locate(&self, path: &Path) -> Option<PathBuf> {
        let mut path = path.to_owned();
        for _ in 0..10 {
            let in_the_way = |parent: &&Path| self.what(parent).is_some_and(|w| *w != What::Folder);
            let Some(parent) = path.ancestors().skip(1).find(in_the_way) else { return Some(path) };
            let What::Symlink(target) = self.what(parent)? else { return None };
            let target = Path::new(std::ffi::OsStr::from_bytes(&target[1..]));
            path = target.join(path.strip_prefix(parent).unwrap());
        }
        None
    }

    fn non_folder(&self, path: &Path) -> Option<Rc<Node>> {
        self.0.get(&self.locate(path)?).filter(|node| node.what != What::Folder).cloned()
    }

    fn has_or_hides(&self, folder: &Path) -> bool {
        let is_no_folder = |path| self.what(path).is_some_and(|what| *what != What::Folder);
        self.0.contains_key(folder) || folder.ancestors().any(is_no_folder)
    }

    fn snapshot(&self) -> Snapshot {
        let nodes = self.0.iter().map(|(path, node)| {
            let names = self.0.values().filter(|other| Rc::ptr_eq(node, other)).count() as u64;
            let links = if node.what == What::Folder { 0 } else { names };
            (path.clone(), Node { links, ..Node::clone(node) })
        });
        Snapshot(nodes.collect())
    }
}

fn unlisted_folder() -> Rc<Node> {
    Rc::new(Node {
        what: What::Folder,
        permissions: 0o755,
        owner: (0, 0),
        mtime: (0, 0),
        links: 0,
        xattrs: BTreeMap::new(),
    })
}

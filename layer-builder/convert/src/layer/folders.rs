//! Finds and makes paths in a layer's tree. The root is its own parent, so none leads outside.

use lamina_erofs::{Content, InodeId, MAX_NAME_LEN, MAX_SYMLINK_LEN, Tree};

use crate::limits::Budget;
use crate::marks::{self, Mark, WHITEOUT};
use crate::{Error, Limits};

const NAME_LEN: Budget = Budget::new("name length", MAX_NAME_LEN as u64);
/// As in Linux.
const SYMLINKS: Budget = Budget::new("number of symlinks in a path", 40);
const SYMLINK_BYTES: Budget = Budget::new("length of a path's symlinks", MAX_SYMLINK_LEN as u64);

/// The names in a path, with `.` and `..` worked out as text.
pub fn split_path(path: &[u8]) -> Result<Vec<&[u8]>, Error> {
    if path.contains(&0) {
        return Err(Error::malformed("a path holds a NUL"));
    }
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    Ok(names)
}

/// A layer's tree, and the limits on its growth.
pub struct Folders {
    pub tree: Tree,
    pub entries: Budget,
    pub metadata_size: Budget,
    pub depth: Budget,
}

/// Where a path to a folder leads: to `folder`, and on through names that do not exist yet.
struct Resolved {
    folder: InodeId,
    missing: Vec<Vec<u8>>,
}

impl Folders {
    pub fn new(limits: &Limits) -> Self {
        Self {
            tree: Tree::new(marks::unlisted_folder().attributes),
            entries: Budget::new("number of entries", limits.entries),
            metadata_size: Budget::new("metadata size", limits.metadata_size),
            depth: Budget::new("path depth", limits.path_depth),
        }
    }

    /// What `names` leads to. A symlink at its end is not followed.
    pub fn find(&self, names: &[&[u8]]) -> Result<Option<InodeId>, Error> {
        let Some((name, parents)) = names.split_last() else { return Ok(Some(Tree::ROOT)) };
        let Resolved { folder, missing } = self.resolve(parents)?;
        Ok(self.tree.child(folder, name).filter(|_| missing.is_empty()))
    }

    /// The folder that `names` leads to, made along with its parents if need be.
    pub fn make(&mut self, names: &[&[u8]]) -> Result<InodeId, Error> {
        let Resolved { folder, missing } = self.resolve(names)?;
        missing.iter().try_fold(folder, |parent, name| {
            self.entries.spend(1)?;
            self.folder_at(parent, name)
        })
    }

    /// The folder `name` in `parent`. If anything else has that name, a new folder replaces it.
    pub fn folder_at(&mut self, parent: InodeId, name: &[u8]) -> Result<InodeId, Error> {
        let mut folder = marks::unlisted_folder();
        match self.tree.child(parent, name) {
            Some(existing) if self.tree[existing].is_directory() => return Ok(existing),
            // What it replaces had already replaced any folder of the layers below.
            Some(_) => {
                Mark::Unlisted.take_off(&mut folder);
                Mark::Opaque.put_on(&mut folder);
            }
            None => {}
        }
        let folder = self.tree.add(folder);
        self.link(parent, name, folder).map(|()| folder)
    }

    pub fn link(&mut self, parent: InodeId, name: &[u8], target: InodeId) -> Result<(), Error> {
        NAME_LEN.check(name.len())?;
        self.metadata_size.spend(name.len() as u64)?;
        self.tree.link(parent, name, target);
        Ok(())
    }

    /// Follows `names` from the root, through this layer's own symlinks.
    fn resolve(&self, names: &[&[u8]]) -> Result<Resolved, Error> {
        let (mut symlinks, mut symlink_bytes) = (SYMLINKS, SYMLINK_BYTES);
        let mut ahead: Vec<&[u8]> = names.iter().rev().copied().collect();
        let mut behind = Vec::new();
        let mut missing = Vec::new();
        let here = |behind: &[InodeId]| behind.last().copied().unwrap_or(Tree::ROOT);

        while let Some(name) = ahead.pop() {
            let child = self.tree.child(here(&behind), name).filter(|_| missing.is_empty());
            match (name, child.map(|id| (id, &self.tree[id].content))) {
                (b"" | b".", _) => {}
                (b"..", _) if missing.is_empty() => drop(behind.pop()),
                (b"..", _) => drop(missing.pop()),
                (_, Some((id, Content::Directory(_)))) => behind.push(id),
                (_, Some((_, Content::Symlink(target)))) => {
                    symlinks.spend(1)?;
                    symlink_bytes.spend(target.len() as u64)?;
                    if target.starts_with(b"/") {
                        behind.clear();
                    }
                    ahead.extend(target.rsplit(|&byte| byte == b'/'));
                }
                (_, Some((_, other))) if *other != WHITEOUT => {
                    return Err(Error::malformed("a parent is not a folder"));
                }
                _ => missing.push(name.to_vec()),
            }
        }
        self.depth.check(behind.len() + missing.len() + 1)?;
        Ok(Resolved { folder: here(&behind), missing })
    }
}

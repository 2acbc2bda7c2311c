//! Turns OCI's whiteout entries into overlayfs's.
//!
//! A whiteout names a path in the layers below, never in its own. They are therefore applied after
//! all other entries, outermost first, and their order in the tar has no effect.

use lamina_erofs::{Attributes, Inode, InodeId, Tree};

use super::folders::{Folders, split_path};
use crate::Error;
use crate::marks::{Mark, WHITEOUT};

const PREFIX: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// Layers made on AUFS carry its bookkeeping in their root, and may have hardlinks into it.
const AUFS_PREFIX: &[u8] = b".wh..wh.";

#[derive(Default)]
pub struct Whiteouts(Vec<Whiteout>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Whiteout {
    depth: usize,
    effect: Effect,
    path: Vec<u8>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Remove,
    Empty,
}

impl Whiteouts {
    /// Keeps an entry for later if it is a whiteout, and returns whether it was.
    pub fn take(
        &mut self,
        parents: &[&[u8]],
        name: &[u8],
        folders: &mut Folders,
    ) -> Result<bool, Error> {
        let (effect, names) = match name.strip_prefix(PREFIX) {
            _ if name == OPAQUE => (Effect::Empty, parents.to_vec()),
            _ if name.starts_with(AUFS_PREFIX) && parents.is_empty() => return Ok(false),
            None => return Ok(false),
            Some(b"" | b"." | b"..") => return Err(Error::malformed("a whiteout names nothing")),
            Some(target) => (Effect::Remove, [parents, &[target]].concat()),
        };
        let path = names.join(&b'/');
        folders.metadata_size.spend(path.len() as u64)?;
        self.0.push(Whiteout { depth: names.len(), effect, path });
        Ok(true)
    }

    pub fn apply(mut self, folders: &mut Folders) -> Result<(), Error> {
        self.0.sort_unstable();
        for Whiteout { effect, path, .. } in &self.0 {
            let names = split_path(path)?;
            match (effect, names.split_last()) {
                (Effect::Remove, Some((name, parents))) => remove(folders, parents, name)?,
                _ => empty(folders, &names)?,
            }
        }

        let tree = &mut folders.tree;
        tree.entries_mut(Tree::ROOT).retain(|name, _| !name.starts_with(AUFS_PREFIX));
        // A tar can also hold a whiteout in overlayfs's own form, so look for them all.
        for id in tree.ids() {
            let mut entries = tree[id].entries().into_iter().flatten();
            if entries.any(|(_, &child)| tree[child].content == WHITEOUT) {
                Mark::HoldsWhiteouts.put_on(&mut tree[id]);
            }
        }
        Ok(())
    }
}

fn remove(folders: &mut Folders, parents: &[&[u8]], name: &[u8]) -> Result<(), Error> {
    let Some(parent) = see_through(folders, parents)? else { return Ok(()) };
    match folders.tree.child(parent, name).map(|id| &mut folders.tree[id]) {
        Some(folder) if folder.is_directory() => {
            Mark::Unlisted.take_off(folder);
            Mark::Opaque.put_on(folder);
            Ok(())
        }
        Some(_) => Ok(()),
        None => {
            let whiteout = Inode { attributes: Attributes::default(), content: WHITEOUT };
            let whiteout = folders.tree.add(whiteout);
            folders.link(parent, name, whiteout)
        }
    }
}

fn empty(folders: &mut Folders, names: &[&[u8]]) -> Result<(), Error> {
    if let Some(folder) = see_through(folders, names)? {
        Mark::Opaque.put_on(&mut folders.tree[folder]);
    }
    Ok(())
}

/// The folder at `names`, made if need be, or `None` if this layer already hides all that the
/// layers below have in it.
fn see_through(folders: &mut Folders, names: &[&[u8]]) -> Result<Option<InodeId>, Error> {
    let hides = |inode: &Inode| !inode.is_directory() || Mark::Opaque.is_on(inode);
    let mut here = Tree::ROOT;
    for name in names {
        if hides(&folders.tree[here]) {
            break;
        }
        here = match folders.tree.child(here, name) {
            Some(child) => child,
            None => folders.entries.spend(1).and_then(|()| folders.folder_at(here, name))?,
        };
    }
    Ok(Some(here).filter(|&here| !hides(&folders.tree[here])))
}

//! Lays an image's layers over each other once, as overlayfs would at every lookup.

use std::collections::HashMap;
use std::mem;

use lamina_erofs::{Content, Inode, InodeId, Order, Tree};
use sha2::{Digest, Sha256};

use crate::limits::Budget;
use crate::marks::{self, Mark, WHITEOUT};
use crate::{BLOCK_BYTES, Error, Limits, REVISION};

/// All that a merge needs of a layer's blob: the fields of [`Converted`](crate::Converted).
#[derive(Clone, Copy, Debug)]
pub struct LayerMetadata<'a> {
    pub head: &'a [u8],
    pub metadata: &'a [u8],
    pub blob_size: u64,
}

/// Makes the merged-metadata blob of `layers`, which are given lowest first.
///
/// That blob, followed at once by the blob of each of `layers` in order, is one EROFS image of the
/// final tree. Its inodes address the layers' blocks directly, so it needs no device table and
/// a file takes no more metadata than it does in its layer.
pub fn merge(layers: &[LayerMetadata], limits: &Limits) -> Result<Vec<u8>, Error> {
    let mut merged = Tree::new(marks::unlisted_folder().attributes);
    marks::remove_all(&mut merged[Tree::ROOT].attributes);
    let mut entries = Budget::new("number of entries in an image", limits.image_entries);
    let mut identity = Sha256::new();
    let mut blocks = 0;
    for layer in layers {
        let tree = read(layer)?;
        let names = tree.ids().filter_map(|id| tree[id].entries()).map(|names| names.len() as u64);
        entries.spend(names.sum())?;
        // The layer's data starts after its head.
        overlay(&mut merged, tree, blocks + 1);
        blocks += layer.blob_size / BLOCK_BYTES;
        identity.update(layer.head);
    }

    let volume = crate::volume(&identity.finalize().into(), Order::MetadataFirst, blocks);
    let image = lamina_erofs::write(&merged, &volume)?;
    drop(merged);
    Ok([image.head, image.metadata].concat())
}

fn read(layer: &LayerMetadata) -> Result<Tree, Error> {
    let (tree, volume) =
        lamina_erofs::read(layer.head, layer.metadata).map_err(Error::malformed)?;
    if let Some(newer) = crate::revision_of(&volume).filter(|&revision| revision > REVISION) {
        let why = format!("its blob has revision {newer}, and this Lamina knows up to {REVISION}");
        return Err(Error::malformed(why));
    }
    let size = (1 + volume.data_blocks) * BLOCK_BYTES + layer.metadata.len() as u64;
    if volume.order != Order::DataFirst || size != layer.blob_size {
        return Err(Error::malformed("its metadata belongs to another blob"));
    }
    Ok(tree)
}

/// Moves the inodes of `layer`, whose data starts at the block `data_start`, into `merged`.
fn overlay(merged: &mut Tree, mut layer: Tree, data_start: u64) {
    // So that the names of a hardlinked file still share an inode.
    let mut moved = HashMap::new();
    let mut pending = vec![(Tree::ROOT, Tree::ROOT)];
    while let Some((upper, lower)) = pending.pop() {
        if Mark::Opaque.is_on(&layer[upper]) {
            merged.entries_mut(lower).clear();
        }
        if !Mark::Unlisted.is_on(&layer[upper]) {
            merged[lower].attributes = mem::take(&mut layer[upper].attributes);
        }
        marks::remove_all(&mut merged[lower].attributes);

        for (name, child) in mem::take(layer.entries_mut(upper)) {
            let id = if layer[child].is_directory() {
                let below = merged.child(lower, &name).filter(|&id| merged[id].is_directory());
                let folder = below.unwrap_or_else(|| merged.add(marks::unlisted_folder()));
                pending.push((child, folder));
                folder
            } else if layer[child].content == WHITEOUT {
                merged.entries_mut(lower).remove(&name);
                continue;
            } else {
                *moved
                    .entry(child)
                    .or_insert_with(|| merged.add(take(&mut layer, child, data_start)))
            };
            merged.entries_mut(lower).insert(name, id);
        }
    }
}

fn take(layer: &mut Tree, id: InodeId, data_start: u64) -> Inode {
    let attributes = mem::take(&mut layer[id].attributes);
    let mut content = mem::replace(&mut layer[id].content, Content::Fifo);
    if let Content::File(file) = &mut content {
        file.extents.iter_mut().for_each(|extent| extent.data_block += data_start);
    }
    Inode { attributes, content }
}

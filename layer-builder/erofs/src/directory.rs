//! A directory's content: blocks of entries, sorted by name so that the kernel can bisect them.

use std::iter;

use zerocopy::{FromBytes, IntoBytes};

use crate::format::{BLOCK_SIZE, Dirent, MAX_NAME_LEN};
use crate::tree::{Content, Entries, InodeId};

const DIRENT_SIZE: usize = size_of::<Dirent>();

/// The content of the directory `own`. `describe` gives an inode's nid and its [`file_type`].
pub fn encode(
    entries: &Entries,
    [own, parent]: [InodeId; 2],
    describe: impl Fn(InodeId) -> (u64, u8),
) -> Vec<u8> {
    let mut sorted: Vec<_> = entries.iter().map(|(name, &id)| (&name[..], id)).collect();
    // The dots have no special place: `-` sorts before them.
    for dots in [(&b"."[..], own), (b"..", parent)] {
        sorted.insert(sorted.partition_point(|(name, _)| *name < dots.0), dots);
    }

    let mut out = Vec::new();
    let mut rest = &sorted[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fits = |(name, _): &&(&[u8], _)| {
            used += DIRENT_SIZE + name.len();
            used <= BLOCK_SIZE
        };
        let block;
        (block, rest) = rest.split_at(rest.iter().take_while(fits).count());

        out.resize(out.len().next_multiple_of(BLOCK_SIZE), 0);
        let mut name_offset = block.len() * DIRENT_SIZE;
        for (name, id) in block {
            let (nid, file_type) = describe(*id);
            let offset = u16::try_from(name_offset).expect("the names fit in a block");
            let dirent =
                Dirent { nid: nid.into(), name_offset: offset.into(), file_type, reserved: 0 };
            out.extend_from_slice(dirent.as_bytes());
            name_offset += name.len();
        }
        block.iter().for_each(|(name, _)| out.extend_from_slice(name));
    }
    out
}

/// The names and nids in one block of a directory, the dots included.
pub fn decode(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let (first, _) = Dirent::read_from_prefix(block).ok()?;
    let dirents = block.get(..first.name_offset.into())?.chunks(DIRENT_SIZE);
    let dirents: Vec<_> =
        dirents.map(|d| Dirent::read_from_bytes(d).ok()).collect::<Option<_>>()?;

    // The last name runs up to the block's padding.
    let last_end = block.iter().rposition(|&byte| byte != 0)? + 1;
    let ends = dirents.iter().skip(1).map(|d| d.name_offset.into()).chain(iter::once(last_end));
    iter::zip(&dirents, ends)
        .map(|(dirent, end)| {
            let name = block.get(dirent.name_offset.into()..end)?;
            is_valid_name(name).then_some((name, dirent.nid.get()))
        })
        .collect()
}

pub fn is_valid_name(name: &[u8]) -> bool {
    (1..=MAX_NAME_LEN).contains(&name.len()) && !name.contains(&0) && !name.contains(&b'/')
}

/// The value of [`Dirent::file_type`].
pub fn file_type(content: &Content) -> u8 {
    match content {
        Content::File(_) => 1,
        Content::Directory(_) => 2,
        Content::CharDevice(_) => 3,
        Content::BlockDevice(_) => 4,
        Content::Fifo => 5,
        Content::Symlink(_) => 7,
    }
}

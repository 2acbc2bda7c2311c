//! Any bytes are either refused, or give a tree that is the same once written and read again.
//!
//! The input is a blob with no file data: a head, and then metadata.

#![no_main]

use lamina_convert::{LayerMetadata, Limits, merge};
use lamina_erofs::{BLOCK_SIZE, read, write};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    let Some((head, metadata)) = input.split_at_checked(BLOCK_SIZE) else { return };
    let Ok((tree, volume)) = read(head, metadata) else { return };

    let blob_size = input.len() as u64 + volume.data_blocks * BLOCK_SIZE as u64;
    let layer = LayerMetadata { head, metadata, blob_size };
    drop(merge(&[layer, layer], &Limits::default()));

    let Ok(first) = write(&tree, &volume) else { return };
    let (tree, volume) = read(&first.head, &first.metadata).unwrap();
    let second = write(&tree, &volume).unwrap();
    assert!(first.head == second.head && first.metadata == second.metadata);
});

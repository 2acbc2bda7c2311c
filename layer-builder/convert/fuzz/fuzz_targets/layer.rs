//! Any bytes are either refused, or give a blob that reads back and merges.

#![no_main]

use std::io;

use lamina_convert::{LayerMetadata, Limits, convert, merge};
use libfuzzer_sys::fuzz_target;

/// Few mutations leave a header's checksum right, so each block that has a tar's magic gets its own.
fn repair_checksums(layer: &mut [u8]) {
    for block in layer.as_chunks_mut::<512>().0 {
        if block[257..].starts_with(b"ustar") {
            block[148..156].fill(b' ');
            let sum: u32 = block.iter().copied().map(u32::from).sum();
            block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        }
    }
}

fuzz_target!(|input: &[u8]| {
    let mut layer = input.to_vec();
    repair_checksums(&mut layer);
    let limits = Limits { data_size: 16 << 20, expanded_size: 1 << 34, ..Limits::default() };
    if let Ok(blob) = convert(&layer[..], io::sink(), &limits) {
        assert_eq!(blob.size, layer.len() as u64);
        let layer =
            LayerMetadata { head: &blob.head, metadata: &blob.metadata, blob_size: blob.blob_size };
        let merged = merge(&[layer, layer], &limits).unwrap();
        let (head, metadata) = merged.split_at(lamina_erofs::BLOCK_SIZE);
        lamina_erofs::read(head, metadata).unwrap();
    }
});

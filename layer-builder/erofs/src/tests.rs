use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::format::{DiskInode, INODE_SLOT};
use crate::*;

const VOLUME: Volume =
    Volume { uuid: [1; 16], label: [2; 16], order: Order::DataFirst, data_blocks: 100 };

fn add(tree: &mut Tree, name: &[u8], content: Content) -> InodeId {
    let id = tree.add(Inode { attributes: Attributes::default(), content });
    tree.link(Tree::ROOT, name, id);
    id
}

fn sample() -> Tree {
    let mut tree = Tree::new(Attributes::default());
    let extent = |file_block, data_block, blocks| Extent { file_block, data_block, blocks };
    let extents = vec![extent(0, 50, 4), extent(8, 10, 2), extent(10, 0, 1)];
    let file = add(&mut tree, b"holes", Content::File(File { size: 10 * 4096 + 1, extents }));
    tree[file].attributes.xattrs.set(Xattr::new(b"user.a", b"value").unwrap());
    tree.link(Tree::ROOT, b"link", file);
    add(&mut tree, b"plain", Content::File(File { size: 1, extents: vec![extent(0, 99, 1)] }));
    add(&mut tree, b"symlink", Content::Symlink(b"plain"[..].into()));
    add(&mut tree, b"-folder", Content::Directory(Entries::new()));
    add(&mut tree, b"disk", Content::BlockDevice(Device::new(8, 300).unwrap()));
    tree
}

#[track_caller]
fn assert_round_trip(tree: &Tree, volume: &Volume) {
    let image = write(tree, volume).unwrap();
    let (read_tree, read_volume) = read(&image.head, &image.metadata).unwrap();
    assert_eq!(read_volume, *volume);
    let root = |tree: &Tree| {
        let entries = tree[Tree::ROOT].entries().unwrap().iter();
        entries.map(|(name, &id)| (name.clone(), tree[id].clone())).collect::<Vec<_>>()
    };
    assert!(root(&read_tree) == root(tree));
    assert_eq!(read_tree.ids().len(), tree.ids().len());
}

#[test]
fn reading_undoes_writing_in_either_order() {
    assert_round_trip(&sample(), &VOLUME);
    assert_round_trip(&sample(), &Volume { order: Order::MetadataFirst, ..VOLUME });
}

#[test]
fn content_of_every_size_around_a_block_survives() {
    for len in 3950..=MAX_SYMLINK_LEN {
        let mut tree = Tree::new(Attributes::default());
        add(&mut tree, b"s", Content::Symlink(vec![b't'; len].into()));
        assert_round_trip(&tree, &VOLUME);
    }
    for last_len in 1..=MAX_NAME_LEN {
        let mut tree = Tree::new(Attributes::default());
        (b'a'..b'p').for_each(|letter| _ = add(&mut tree, &[letter; 245], Content::Fifo));
        add(&mut tree, &vec![b'z'; last_len], Content::Fifo);
        assert_round_trip(&tree, &VOLUME);
    }
}

#[test]
fn an_image_past_32_bits_of_blocks_is_refused() {
    let error = write(&sample(), &Volume { data_blocks: 1 << 32, ..VOLUME }).unwrap_err();
    assert_eq!(error.what, "image size");
}

#[test]
fn a_directory_that_holds_itself_is_corrupt() {
    let mut tree = Tree::new(Attributes::default());
    add(&mut tree, b"loop", Content::Fifo);
    let mut image = write(&tree, &VOLUME).unwrap();
    // The third entry, after the dots, takes the root's nid.
    image.metadata[INODE_SLOT + size_of::<DiskInode>() + 2 * 12] = 1;
    let error = read(&image.head, &image.metadata).unwrap_err();
    assert_eq!(error.to_string(), "corrupt EROFS metadata: a directory has two names");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn damage_is_refused_or_gives_a_writable_tree(damage in vec((0..800usize, any::<u8>()), 1..4)) {
        let mut image = write(&sample(), &VOLUME).unwrap();
        damage.into_iter().for_each(|(offset, byte)| image.metadata[offset] = byte);
        if let Ok((tree, volume)) = read(&image.head, &image.metadata) {
            prop_assert!(write(&tree, &volume).is_ok());
        }
    }
}

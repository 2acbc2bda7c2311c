use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::BLOCK_SIZE;

const GRANULE: Granule = Granule(2 * BLOCK_BYTES);

fn written(fill: impl FnOnce(&mut FileWriter<&mut Vec<u8>>)) -> (File, Vec<u8>) {
    let mut out = Vec::new();
    let mut data = DataWriter::new(&mut out);
    let mut writer = data.start_file(GRANULE);
    fill(&mut writer);
    let file = writer.finish().unwrap();
    assert_eq!(data.finish().unwrap() * BLOCK_BYTES, out.len() as u64);
    (file, out)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn stores_exactly_the_granules_with_data(runs in vec((0..2u8, 1..20_000usize), 0..6)) {
        let bytes: Vec<u8> = runs.iter().flat_map(|&(byte, len)| vec![byte; len]).collect();
        let whole = written(|writer| writer.write(&bytes).unwrap());
        let by_runs = written(|writer| {
            for &(byte, len) in &runs {
                match byte {
                    0 => writer.skip_to(writer.file.size + len as u64).unwrap(),
                    _ => writer.write(&vec![byte; len]).unwrap(),
                }
            }
        });
        prop_assert_eq!(&whole, &by_runs);

        let granules = bytes.chunks(2 * BLOCK_SIZE).filter(|granule| granule.contains(&1));
        let mut expected = granules.collect::<Vec<_>>().concat();
        expected.resize(expected.len().next_multiple_of(BLOCK_SIZE), 0);
        prop_assert_eq!(whole.1, expected);
    }
}

#[test]
fn granules_grow_with_the_root_of_the_size() {
    let sizes = [0, 1 << 30, 1 << 40, u64::MAX];
    assert_eq!(sizes.map(|size| Granule::for_size(size).0), [64 << 10, 64 << 10, 2 << 20, 1 << 30]);
}

#[test]
fn many_regions_make_for_a_finer_granule() {
    let regions = |count: u64| (0..count).map(|n| n << 20..(n << 20) + 1).collect::<Vec<_>>();
    assert_eq!(Granule::for_regions(1 << 30, &regions(1)).0, 64 << 10);
    assert_eq!(Granule::for_regions(1 << 30, &regions(1000)).0, 4 << 10);
}

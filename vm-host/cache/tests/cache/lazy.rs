use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    process::{Command, Stdio},
    time::Duration,
};

use bytesize::ByteSize;
use lamina_blobstore::{
    Blob,
    ErrorKind::{Corrupt, Unavailable},
};
use lamina_cache::{ErrorKind, FetchMode};
use lamina_types::{ChunkId, Tenant};
use rustix::process::{Signal, kill_process};
use tokio::time::timeout;

use crate::fixture::*;

const SIZE: usize = 16 * MIB;
/// A page in the middle of the blob.
const PAGE: std::ops::Range<usize> = 8 * MIB..8 * MIB + 4096;
/// Long enough for a read that will not wait to end.
const MOMENT: Duration = Duration::from_millis(700);

async fn setup() -> (World, Blob, Vec<u8>) {
    let (world, bytes) = (World::new().await, noise(1, SIZE));
    let blob = world.blob(&bytes).await;
    (world, blob, bytes)
}

pub async fn a_read_fetches_only_what_it_needs() {
    let (world, blob, bytes) = setup().await;
    let cache = world.cache("cache");
    let attachment = attach(&cache, &blob).await;
    assert_eq!(present(&cache, &blob).await, 0);
    assert_eq!(read(&attachment, PAGE).await.unwrap(), bytes[PAGE]);
    let status = cache.status(&blob).await.unwrap();
    assert!(status.lazy && (1..=MIB as u64).contains(&status.present_bytes), "{status:?}");
    assert!(fs::read(&attachment.paths()[0]).unwrap() == bytes);
    assert!(File::options().write(true).open(&attachment.paths()[0]).is_err());
}

pub async fn sandboxes_share_one_inode() {
    let (world, blob, _) = setup().await;
    let caches = [world.cache("cache"), world.cache("cache")];
    let attachments =
        futures::future::join_all(caches.iter().map(|cache| attach(cache, &blob))).await;
    let [first, second] = [0, 1].map(|index| fs::metadata(&attachments[index].paths()[0]).unwrap());
    assert_eq!((first.dev(), first.ino(), first.len()), (second.dev(), second.ino(), blob.size));
    assert_eq!(world.servers().len(), 1);
    drop(attachments);
    eventually(async || world.servers().is_empty()).await;
}

pub async fn auto_is_lazy_for_large_blobs_alone() {
    let (world, large, bytes) = setup().await;
    let small = world.blob(&noise(2, MIB)).await;
    let cache = world.cache_with("cache", |config| config.lazy_threshold = ByteSize::mib(2));
    let plan =
        prepare(&cache, &[large.clone(), small.clone(), large.clone()], FetchMode::Auto).await;
    assert!(plan.is_lazy());
    assert_eq!([present(&cache, &large).await, present(&cache, &small).await], [0, small.size]);
    let attachment = plan.attach().await.unwrap();
    let contents: Vec<_> = attachment.paths().iter().map(|path| fs::read(path).unwrap()).collect();
    assert!(contents == [bytes.clone(), noise(2, MIB), bytes]);
}

pub async fn the_rest_arrives_and_then_the_plain_file_is_used() {
    let (world, blob, bytes) = setup().await;
    let cache = world.cache_with("cache", |config| config.fill_rate = ByteSize::mib(50));
    let blobs = [blob];
    assert!(prepare(&cache, &blobs, FetchMode::Lazy).await.is_lazy());
    eventually(async || world.servers().is_empty()).await;

    world.cut_off_store();
    let plan = prepare(&cache, &blobs, FetchMode::Lazy).await;
    let attachment = plan.attach().await.unwrap();
    assert!(!plan.is_lazy() && attachment.paths()[0].starts_with(world.path("cache")));
    assert!(fs::read(&attachment.paths()[0]).unwrap() == bytes);
}

pub async fn served_pages_leave_the_backing_file() {
    let (world, blob, _) = setup().await;
    let attachment = attach(&world.cache("cache"), &blob).await;
    read(&attachment, 0..SIZE).await.unwrap();
    let mut fincore = Command::new("fincore");
    fincore
        .args(["--bytes", "--noheadings", "--output=RES"])
        .arg(world.state_file("cache", &blob, "data"));
    eventually(async || fincore.output().unwrap().stdout.trim_ascii() == b"0").await;
}

pub async fn a_partial_blob_outlasts_its_server() {
    let (world, blob, bytes) = setup().await;
    let cache = world.cache("cache");
    read(&attach(&cache, &blob).await, PAGE).await.unwrap();
    eventually(async || world.servers().is_empty()).await;

    world.cut_off_store();
    assert!(cache.fetch(&blob, &|_, _| {}).await.is_err());
    assert_eq!(read(&attach(&cache, &blob).await, PAGE).await.unwrap(), bytes[PAGE]);
}

pub async fn after_a_power_cut_only_sound_chunks_are_present() {
    let (world, blob, bytes) = setup().await;
    let cache = world.cache("cache");
    read(&attach(&cache, &blob).await, 0..SIZE).await.unwrap();
    eventually(async || world.servers().is_empty()).await;

    // The marks reached the disk during an earlier boot, and one page of data did not.
    let open =
        |name| File::options().write(true).open(world.state_file("cache", &blob, name)).unwrap();
    open("present").write_all_at(b"another boot", 0).unwrap();
    open("data").write_all_at(&[0; 4096], 0).unwrap();
    let lost = u64::from(world.chunks(&blob).await[0].size);
    assert_eq!(present(&cache, &blob).await, blob.size - lost);
    assert!(read(&attach(&cache, &blob).await, 0..SIZE).await.unwrap() == bytes);
}

pub async fn a_read_waits_out_an_outage_and_killed_servers() {
    let (world, blob, bytes) = setup().await;
    let attachment = attach(&world.cache("cache"), &blob).await;
    world.cut_off_store();
    let mut reader = Box::pin(read(&attachment, 0..SIZE));
    for signal in [Signal::KILL, Signal::TERM, Signal::KILL] {
        assert!(timeout(MOMENT, &mut reader).await.is_err());
        let old = world.servers();
        kill_process(old[0], signal).unwrap();
        eventually(async || world.servers().iter().any(|pid| *pid != old[0])).await;
    }
    world.restore_store();
    assert!(reader.await.unwrap() == bytes);
}

pub async fn a_long_outage_fails_the_reader_with_its_cause() {
    let (world, blob, _) = setup().await;
    let cache = world.cache_with("cache", |config| config.outage_timeout = Duration::from_secs(1));
    let attachment = attach(&cache, &blob).await;
    world.cut_off_store();
    let reader = read(&attachment, PAGE);
    let error = attachment.failure().await;
    assert_eq!(error.kind(), ErrorKind::Store(Unavailable));
    assert!(error.to_string().contains("waited for 1s"), "{error}");
    assert!(reader.await.is_err());
}

pub async fn a_reader_can_be_killed_during_an_outage() {
    let (world, blob, _) = setup().await;
    let attachment = attach(&world.cache("cache"), &blob).await;
    world.cut_off_store();
    // A direct read, like some page faults, keeps its thread until it is answered.
    let mut reader = tokio::process::Command::new("dd");
    reader.args(["iflag=direct", "bs=4096"]).stdout(Stdio::null());
    let mut reader = reader.stdin(File::open(&attachment.paths()[0]).unwrap()).spawn().unwrap();
    assert!(timeout(MOMENT, reader.wait()).await.is_err());
    reader.kill().await.unwrap();
    assert!(timeout(MOMENT, attachment.failure()).await.is_err());
}

pub async fn a_damaged_chunk_fails_the_reader_with_its_cause() {
    let (world, blob, bytes) = setup().await;
    let damaged = world.chunks(&blob).await[0];
    let file = File::options().write(true).open(world.chunk_file(&blob, damaged)).unwrap();
    file.write_all_at(b"rot", 1000).unwrap();
    let cache = world.cache_with("cache", |config| config.fill_rate = ByteSize::mib(50));
    let attachment = attach(&cache, &blob).await;
    eventually(async || present(&cache, &blob).await == blob.size - u64::from(damaged.size)).await;
    assert_eq!(read(&attachment, PAGE).await.unwrap(), bytes[PAGE]);

    let reader = read(&attachment, 0..4096);
    let error = attachment.failure().await;
    assert_eq!(error.kind(), ErrorKind::Store(Corrupt));
    assert!(error.to_string().contains(&damaged.id.hex()), "{error}");
    assert!(reader.await.is_err());
}

pub async fn a_recorded_start_is_fetched_before_it_is_read() {
    let (world, blob, bytes) = setup().await;
    let (first, second) = (world.cache("first"), world.cache("second"));
    read(&attach(&first, &blob).await, PAGE).await.unwrap();
    eventually(async || world.servers().is_empty()).await;

    let attachment = attach(&second, &blob).await;
    eventually(async || present(&second, &blob).await == present(&first, &blob).await).await;
    world.cut_off_store();
    assert_eq!(read(&attachment, PAGE).await.unwrap(), bytes[PAGE]);
}

pub async fn a_recorded_start_outlives_one_whose_blob_arrived_early() {
    let (world, blob, _) = setup().await;
    let (tenant, unread) = (Tenant::default(), world.chunks(&blob).await[0].id);
    world.store.record_start(&tenant, image(), vec![unread]).await.unwrap();
    let cache = world.cache_with("cache", |config| config.fill_rate = ByteSize::mib(50));
    let attachment = attach(&cache, &blob).await;
    attachment.arrival().await;
    read(&attachment, PAGE).await.unwrap();
    drop(attachment);
    eventually(async || world.servers().is_empty()).await;

    let recorded = world.store.recorded_start(&tenant, image()).await.unwrap();
    assert!(recorded.len() > 1 && recorded.contains(&unread), "{recorded:?}");
}

pub async fn a_bad_recorded_start_costs_nothing_but_time() {
    let (world, blob, bytes) = setup().await;
    let tenant = Tenant::default();
    world.store.record_start(&tenant, image(), vec![ChunkId::of(b"unknown")]).await.unwrap();
    assert_eq!(read(&attach(&world.cache("first"), &blob).await, PAGE).await.unwrap(), bytes[PAGE]);
    eventually(async || world.servers().is_empty()).await;

    fs::write(world.path(format!("objects/v1/default/starts/{}", image().hex())), "{").unwrap();
    assert_eq!(
        read(&attach(&world.cache("second"), &blob).await, PAGE).await.unwrap(),
        bytes[PAGE]
    );
    eventually(async || world.servers().is_empty()).await;
    assert_eq!(world.store.recorded_start(&tenant, image()).await.unwrap().len(), 1);
}

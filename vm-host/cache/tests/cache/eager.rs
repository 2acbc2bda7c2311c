use std::{
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    sync::{
        Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use bytesize::ByteSize;
use lamina_blobstore::{
    Blob,
    ErrorKind::{Corrupt, Unavailable},
};
use lamina_cache::{Cache, ErrorKind, Progress, Status};
use lamina_types::Scope;

use crate::fixture::*;

pub async fn a_blob_becomes_one_read_only_file() {
    let (world, bytes) = (World::new().await, noise(1, 5 * MIB));
    let (cache, blob) = (world.cache("cache"), world.blob(&bytes).await);
    let steps = Mutex::new(Vec::new());
    let note = |_: &Blob, step: Progress| steps.lock().unwrap().push(step);
    let path = cache.fetch(&blob, &note).await.unwrap();
    assert!(fs::read(&path).unwrap() == bytes);
    assert!(fs::metadata(&path).unwrap().permissions().readonly());
    let whole = Status { blob: blob.clone(), present_bytes: blob.size, lazy: false };
    assert_eq!(cache.list().await.unwrap(), [whole]);

    world.cut_off_store();
    assert_eq!(cache.fetch(&blob, &note).await.unwrap(), path);
    let steps = steps.into_inner().unwrap();
    let end = |reused| Progress { done: blob.size, total: blob.size, finished: true, reused };
    assert!(steps.len() > 5 && steps.is_sorted_by_key(|step| step.done));
    assert_eq!(steps[steps.len() - 2..], [end(false), end(true)]);
}

pub async fn a_blob_is_taken_as_it_is_written_if_it_fits() {
    let world = World::new().await;
    let write = async |cache: &Cache, bytes: &[u8], is_finished: bool| {
        let mut writer = world.store.publisher().await.unwrap().blob_writer(Scope::Shared);
        tokio::task::block_in_place(|| {
            let (head, body) = bytes.split_at(4096);
            writer.copy_to(cache.copier()(head.len()));
            writer.write_all(body).unwrap();
            is_finished.then(|| writer.finish(head).unwrap())
        })
    };
    let cache = world.cache_with("cache", |config| {
        (config.max_size, config.min_free) = (ByteSize::mib(8), ByteSize(0))
    });
    let cramped = world.cache_with("cramped", |config| config.min_free = ByteSize::pib(1));
    let bytes = noise(1, 5 * MIB);
    write(&cramped, &bytes, true).await;
    write(&cache, &bytes, false).await;
    assert_eq!([cramped.list().await.unwrap(), cache.list().await.unwrap()], [[], []]);

    let blob = write(&cache, &bytes, true).await.unwrap();
    write(&cache, &noise(2, 5 * MIB), true).await;
    let whole = Status { blob: blob.clone(), present_bytes: blob.size, lazy: false };
    assert_eq!(cache.list().await.unwrap(), [whole]);
    world.cut_off_store();
    let path = cache.fetch(&blob, &|_, _| {}).await.unwrap();
    assert!(fs::read(&path).unwrap() == bytes);
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o444);
}

/// Caches share nothing but their folder, so each is as another process.
pub async fn of_many_callers_one_fetches() {
    let (world, bytes) = (World::new().await, noise(1, 20 * MIB));
    let (blob, fetchers) = (world.blob(&bytes).await, AtomicU32::new(0));
    let count = |_: &Blob, step: Progress| {
        fetchers.fetch_add((step.finished && !step.reused).into(), Relaxed);
    };
    let callers = [(); 6].map(async |()| {
        fs::read(world.cache("cache").fetch(&blob, &count).await.unwrap()).unwrap()
    });
    assert!(futures::future::join_all(callers).await.iter().all(|read| *read == bytes));
    assert_eq!(fetchers.into_inner(), 1);
}

pub async fn a_failed_fetch_leaves_no_file() {
    let world = World::new().await;
    let (cache, blob) = (world.cache("cache"), world.blob(&noise(1, 5 * MIB)).await);
    let last = world.chunks(&blob).await.pop().unwrap();
    fs::write(world.chunk_file(&blob, last), "LMC\0other bytes").unwrap();
    let error = cache.fetch(&blob, &|_, _| {}).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store(Corrupt));
    assert!(error.to_string().contains(&last.id.hex()), "{error}");
    assert_eq!(cache.list().await.unwrap(), []);
    assert_eq!(fs::read_dir(world.state_file("cache", &blob, "")).unwrap().count(), 0);

    world.cut_off_store();
    let error = cache.fetch(&blob, &|_, _| {}).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store(Unavailable));
}

pub async fn a_blob_of_the_wrong_size_is_fetched_again() {
    let (world, bytes) = (World::new().await, noise(1, 2 * MIB));
    let (cache, blob) = (world.cache("cache"), world.blob(&bytes).await);
    let path = cache.fetch(&blob, &|_, _| {}).await.unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, &bytes[..MIB]).unwrap();
    assert!(fs::read(cache.fetch(&blob, &|_, _| {}).await.unwrap()).unwrap() == bytes);
}

pub async fn chunks_are_copied_from_other_blobs_of_the_scope_alone() {
    let (world, old) = (World::new().await, noise(1, 10 * MIB));
    let new = [&noise(2, 8192)[..], &old].concat();
    let (cache, donor) = (world.cache("cache"), world.blob(&old).await);
    let (rebuilt, foreign) = (world.blob(&new).await, world.blob_in(Scope::Shared, &old).await);
    cache.fetch(&donor, &|_, _| {}).await.unwrap();
    for blob in [&donor, &foreign] {
        for chunk in world.chunks(blob).await {
            fs::remove_file(world.chunk_file(blob, chunk)).unwrap();
        }
    }
    assert!(fs::read(cache.fetch(&rebuilt, &|_, _| {}).await.unwrap()).unwrap() == new);
    let error = cache.fetch(&foreign, &|_, _| {}).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Store(Corrupt));
}

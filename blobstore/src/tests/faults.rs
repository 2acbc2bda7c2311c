//! What only one back end can suffer.

use std::{fs, io::Write, net::TcpListener, os::unix::fs::MetadataExt};

use super::{fixture::*, seaweed::store_at};
use crate::{ErrorKind, Location, backend::blocking, key::Key};

#[tokio::test]
async fn a_server_that_refuses_connections_is_named() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let error = store_at(port, "dead").await.find_image(&tenant(), &name("app")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let text = error.to_string();
    assert!(text.contains(&format!("s3://lamina/dead at http://127.0.0.1:{port}")), "{text}");
    assert!(text.contains("refused"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_is_given_up_on() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let store = store_at(listener.local_addr().unwrap().port(), "silent").await;
    let start = tokio::time::Instant::now();
    assert_eq!(store.publisher().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert!(start.elapsed().as_secs() < 30);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chunk_that_a_power_cut_left_short_is_written_again_and_no_other() {
    let (store, folder) = folder_store().await;
    let (publisher, bytes) = (store.publisher().await.unwrap(), noise(1, 2 * MIB));
    let blob = write_blob(&publisher, &bytes).await;
    let list = store.chunk_list(&blob).await.unwrap();
    let [short, sound] = [0, 1].map(|index| {
        folder.path().join("store").join(Key::chunk(&scope(), list[index].id).as_str())
    });
    fs::File::options().write(true).open(short).unwrap().set_len(4096).unwrap();
    let inode = fs::metadata(&sound).unwrap().ino();

    write_blob(&publisher, &bytes).await;
    assert!(store.read(&blob, 0..u64::MAX).await.unwrap() == bytes);
    assert_eq!(fs::metadata(&sound).unwrap().ino(), inode);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_has_failed_makes_no_blob() {
    let (store, folder) = folder_store().await;
    let mut writer = store.publisher().await.unwrap().blob_writer(scope());
    let obstacle = folder.path().join("store/v1/default");
    fs::write(&obstacle, "not a folder").unwrap();
    let error = blocking(move || {
        writer.write_all(&noise(1, 32 * MIB)).unwrap_err();
        fs::remove_file(obstacle).unwrap();
        writer.finish(&[]).unwrap_err()
    });
    assert_eq!(error.await.kind(), ErrorKind::Unavailable);
}

#[test]
fn a_location_is_a_folder_or_a_bucket() {
    let s3 = |prefix: &str| Ok(Location::S3 { bucket: "b".into(), prefix: prefix.into() });
    assert_eq!("s3://b".parse(), s3(""));
    assert_eq!("s3://b/x/y/".parse(), s3("x/y"));
    assert_eq!("some/folder".parse(), Ok(Location::Folder("some/folder".into())));
    for text in ["", "s3://", "s3:///x", "gs://b", "http://host/b"] {
        assert!(text.parse::<Location>().is_err(), "{text:?} was accepted");
    }
}

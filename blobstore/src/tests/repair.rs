use super::fixture::*;
use crate::{ErrorKind, Store, backend::Durability, key::Key};

pub async fn damage_is_found_and_the_next_pull_repairs_it(store: Store) {
    let bytes = noise(1, 3 * MIB);
    let image = pull(&store, "app", &bytes).await;
    pull(&store, "bystander", b"layer").await;
    let before = keys(&store).await;
    assert!(store.verify().await.unwrap().faults.is_empty());

    let blob = &image.layers[0].layer.blob;
    let list = store.chunk_list(blob).await.unwrap();
    let [flipped, lost] = [0, 1].map(|index| Key::chunk(&scope(), list[index].id));
    let mut stored = store.backend.get(&flipped).await.unwrap().unwrap().to_vec();
    stored[1000] ^= 1;
    store.backend.put(&flipped, vec![stored.into()], Durability::Now).await.unwrap();
    store.backend.delete(&lost).await.unwrap();
    for chunk in &list[..2] {
        let error = store.read(blob, chunk.offset..chunk.offset + 1).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
        assert!(error.to_string().contains(&chunk.id.hex()), "{error}");
    }

    let report = store.verify().await.unwrap();
    assert_eq!((report.faults.len(), report.images), (2, vec![(tenant(), name("app"))]));
    let publisher = store.publisher().await.unwrap();
    assert_eq!(publisher.image(&tenant(), image.digest, REVISION).await.unwrap(), None);
    publisher.close().await;

    assert_eq!(pull(&store, "app", &bytes).await, image);
    assert_holds(&store, &image, &bytes).await;
    assert_eq!(keys(&store).await, before);
}

pub async fn damaged_records_do_not_outlast_a_check_and_a_pull(store: Store) {
    let image = pull(&store, "app", b"layer").await;
    let layer = Key::layer(&scope(), image.layers[0].layer.digest, REVISION);
    for key in [&layer, &Key::image(&tenant(), image.digest, REVISION)] {
        store.backend.put(key, vec!["{".into()], Durability::Now).await.unwrap();
    }
    let report = store.verify().await.unwrap();
    assert_eq!((report.faults.len(), report.images), (2, vec![(tenant(), name("app"))]));
    assert_eq!(store.backend.size(&layer).await.unwrap(), None);

    pull(&store, "app", b"layer").await;
    assert!(store.verify().await.unwrap().faults.is_empty());
}

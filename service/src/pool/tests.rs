use std::fs;

use super::*;

fn pool(sources: &[&str]) -> Pool {
    Pool::new(sources.iter().map(|it| it.parse().unwrap()).collect(), &Default::default()).unwrap()
}

async fn addresses(pool: &Pool) -> Vec<String> {
    pool.state.lock().await.read = None;
    pool.members().await.iter().map(|member| member.address.clone()).collect()
}

#[tokio::test]
async fn a_file_is_followed_and_a_bad_one_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("members");
    let pool = pool(&[&format!("file:{}", path.display()), "unix:/a"]);
    assert_eq!(addresses(&pool).await, ["unix:/a"]);
    fs::write(&path, "\u{feff}# Two\r\n unix:/b # new\r\n\r\nunix:/a").unwrap();
    assert_eq!(addresses(&pool).await, ["unix:/a", "unix:/b"]);
    fs::write(&path, "unix:/c\nnonsense").unwrap();
    assert_eq!(addresses(&pool).await, ["unix:/a", "unix:/b"]);
    fs::write(&path, "").unwrap();
    assert_eq!(addresses(&pool).await, ["unix:/a"]);
}

#[tokio::test]
async fn a_name_gives_its_addresses() {
    let found = addresses(&pool(&["dns+https://localhost:7"])).await;
    assert!(found.contains(&"https://127.0.0.1:7".into()), "{found:?}");
    for bad in ["dns+unix:/a", "dns+https://name", "file:", "name:1"] {
        assert!(bad.parse::<Source>().is_err(), "{bad}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_member_unless_that_leaves_or_fails() {
    let (three, two) = (pool(&["unix:/a", "unix:/b", "unix:/c"]), pool(&["unix:/b", "unix:/a"]));
    let first = async |pool: &Pool, key: u8| pool.in_order(&key.to_string()).await.remove(0);
    let mut chosen = BTreeMap::<_, u8>::new();
    for key in 0..90 {
        let address = first(&three, key).await.address.clone();
        assert!(address == "unix:/c" || address == first(&two, key).await.address);
        *chosen.entry(address).or_default() += 1;
    }
    assert!(chosen.len() == 3 && chosen.values().all(|&keys| keys > 15), "{chosen:?}");

    let favourite = first(&three, 0).await;
    favourite.set_failed(true);
    assert_ne!(first(&three, 0).await.address, favourite.address);
    tokio::time::advance(DISTRUST).await;
    assert_eq!(first(&three, 0).await.address, favourite.address);
}

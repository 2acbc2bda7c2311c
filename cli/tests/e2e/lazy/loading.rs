//! What is fetched when, and what the guest then maps.

use std::fs;

use super::*;
use crate::support::{Sandbox, Server, Vmm, eventually, on_both_vmms};

/// The device and the path of the VMM's mapping of the blob of `/data`.
fn mapping(sandbox: &Sandbox<'_>) -> (String, String) {
    let status = sandbox.inspect();
    let id = data_blob(&status["blobs"])["id"].as_str().unwrap();
    let maps = fs::read_to_string(format!("/proc/{}/maps", status["vmm_pid"])).unwrap();
    let fields: Vec<_> =
        maps.lines().find(|line| line.contains(id)).unwrap().split_whitespace().collect();
    (fields[3].to_owned(), fields[5].to_owned())
}

fn is_plain(sandbox: &Sandbox<'_>) -> bool {
    Path::new(&mapping(sandbox).1).starts_with(sandbox.home.path())
}

fn guests_boot_before_their_image_arrives_and_share_its_pages(vmm: Vmm) {
    let home = cold(Home::on(vmm));
    let (first, second) = (home.create(LAZY, NAME), home.create(LAZY, NAME));
    let status = first.inspect();
    let blob = data_blob(&status["blobs"]);
    assert_eq!((&status["lazy"], &blob["fetch"]), (&true.into(), &"lazy".into()));
    assert!(blob["present_bytes"].as_u64().unwrap() < FILE_SIZE as u64, "{blob}");
    assert_eq!(mapping(&first), mapping(&second));
    assert!(!is_plain(&first));

    assert_eq!(first.sh(HASH_TREE), tree_hash());
    fs::rename(home.scratch("store/v1/default/chunks"), home.scratch("gone")).unwrap();
    assert_eq!(second.sh(HASH_TREE), tree_hash());
    home.lamina(&["sandbox", "rm", "-f", &first.id, &second.id]).ok();
    home.assert_nothing_left();
}
on_both_vmms!(guests_boot_before_their_image_arrives_and_share_its_pages);

#[test]
fn a_server_fetches_the_rest_and_later_sandboxes_map_the_plain_file() {
    let home = cold(Home::new())
        .env("LAMINA_HOST_CACHE__FILL_RATE", "2MiB")
        .env("LAMINA_HOST_CACHE__LAZY_THRESHOLD", "10MiB");
    let _server = Server::start(&home);
    home.run(&[], NAME, "true").ok();
    eventually("the fault server is done", || home.processes().len() == 1);
    let blob = cached(&home);
    assert_eq!((&blob["present_bytes"], &blob["fetch"]), (&blob["size_bytes"], &"lazy".into()));

    let sandbox = home.create(LAZY, NAME);
    assert!(is_plain(&sandbox) && sandbox.inspect()["lazy"] == false);
    assert_eq!(sandbox.sh(HASH_TREE), tree_hash());
}

on_both_vmms!(a_running_guest_moves_to_the_plain_file_once_that_has_arrived);
fn a_running_guest_moves_to_the_plain_file_once_that_has_arrived(vmm: Vmm) {
    let home = cold(Home::on(vmm)).env("LAMINA_HOST_CACHE__FILL_RATE", "100MiB");
    // Holds the blob's arrival up until the guest runs.
    let (_, chunk) = middle_chunk(&home);
    fs::rename(&chunk, home.scratch("withheld")).unwrap();
    let early = home.create(LAZY, NAME);
    let reader = "cat /data/00 | md5sum > /first
        (while cat /data/00 | md5sum | cmp -s - /first; do :; done; touch /changed) >&- 2>&- &";
    early.sh(reader);
    assert!(!is_plain(&early));

    fs::rename(home.scratch("withheld"), chunk).unwrap();
    eventually("the guest reads the plain file", || is_plain(&early));
    eventually("the fault server has gone", || {
        !home.processes().iter().any(|(_, command)| command.contains("__fault-server"))
    });
    assert_eq!(early.sh(&format!("[ ! -e /changed ] && {HASH_TREE}")), tree_hash());
    assert_eq!(mapping(&early), mapping(&home.create(LAZY, NAME)));
}

#[test]
fn a_pull_makes_a_loading_image_whole() {
    let home = cold(Home::new());
    let sandbox = home.create(LAZY, NAME);
    sandbox.sh("cat /data/03 >/dev/null");
    home.lamina(&["image", "pull", "--pull", "never", NAME]).ok();
    let blob = cached(&home);
    assert_eq!(blob["present_bytes"], blob["size_bytes"]);
    fs::rename(home.scratch("store/v1/default/chunks"), home.scratch("gone")).unwrap();
    assert_eq!(sandbox.sh(HASH_TREE), tree_hash());
}

#[test]
fn small_blobs_are_fetched_eagerly_by_default() {
    let home = cold(Home::new());
    let sandbox = home.create(&[], NAME);
    assert!(is_plain(&sandbox) && sandbox.inspect()["lazy"] == false);
    assert_eq!(cached(&home)["fetch"], "eager");
}

#[test]
fn the_next_cold_host_fetches_what_the_last_start_read() {
    let first = cold(Home::new());
    first.run(LAZY, NAME, "cat /data/05 /data/17 >/dev/null").ok();
    first.assert_nothing_left();

    let second = without_fill(Home::new()).env("LAMINA_STORE", first.scratch("store"));
    let sandbox = second.create(LAZY, NAME);
    let start = fs::read_dir(first.scratch("store/v1/default/starts")).unwrap().next().unwrap();
    let start: Value = serde_json::from_slice(&fs::read(start.unwrap().path()).unwrap()).unwrap();
    assert!(start["chunks"].as_array().unwrap().len() > 4, "{start}");
    eventually("the files have arrived unread", || {
        cached(&second)["present_bytes"].as_u64().unwrap() >= 2 * FILE_SIZE as u64
    });
    assert_eq!(sandbox.sh(HASH_TREE), tree_hash());
}

/// Hides the device in a mount namespace of the command's own.
#[test]
#[ignore = "needs root"]
fn without_fuse_auto_is_eager_and_both_say_why_as_root() {
    let home = cold(Home::new()).env("LAMINA_HOST_CACHE__LAZY_THRESHOLD", "1MiB");
    let run = |mode| {
        let script = r#"mount --bind /dev/null /dev/fuse && exec "$@""#;
        home.program(
            "unshare",
            &["--mount", "sh", "-c", script, "sh", env!("CARGO_BIN_EXE_lamina")],
        )
        .args(&["run", "--fetch", mode, NAME, "--", "sh", "-c", HASH_TREE])
    };
    run("lazy").fails(125, "cannot fetch lazily");
    let auto = run("auto").output().expect(0, "warning: the start waited for whole images");
    assert_eq!(auto.expect(0, "cannot fetch lazily").stdout.trim_end(), tree_hash());
    assert_eq!(cached(&home)["fetch"], "eager");
}

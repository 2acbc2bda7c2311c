//! Copies of a sandbox.

use crate::support::{Home, Program, Sandbox, Vmm, on_both_vmms};

fn clone<'a>(original: &Sandbox<'a>, flags: &[&str]) -> Vec<Sandbox<'a>> {
    let ids = original.command("clone", flags).ok();
    ids.lines().map(|id| Sandbox { home: original.home, id: id.into() }).collect()
}

/// Syncs nothing, and at every instant `first` is equal to `second` or one ahead.
const COUNT: &str = "
    n=0
    while :; do
        n=$((n + 1))
        for name in first second; do echo $n > /next; mv /next /$name; done
    done
";

on_both_vmms!(clones_of_a_busy_sandbox_are_consistent_and_apart);
fn clones_of_a_busy_sandbox_are_consistent_and_apart(vmm: Vmm) {
    let home = Home::on(vmm);
    let flags = ["--upper", "disk", "--name", "original", "-e", "KEPT=yes", "-l", "a=1"];
    let original = home.create(&flags, &home.busybox());
    let counter = original.exec(&["-d"], COUNT).ok();
    let hash =
        original.sh("until [ -e /second ]; do sleep 0.1; done; seq 99999 | tee /data | md5sum");

    let clones = clone(&original, &["-n", "2", "-l", "b=2"]);
    original.sh("n=$(cat /first); until [ $(cat /first) -gt $n ]; do sleep 0.1; done");
    original.command("kill", &[&counter]).ok();
    assert_eq!(clones.len(), 2);
    for clone in &clones {
        assert_eq!(clone.sh("md5sum < /data"), hash);
        assert!(["0", "1"].contains(&&*clone.sh("echo $(($(cat /first) - $(cat /second)))")));
        assert_eq!(clone.sh("test ! -e /mine && touch /mine && echo $KEPT"), "yes");
        assert_eq!(clone.inspect()["spec"]["labels"], serde_json::json!({ "a": "1", "b": "2" }));
    }
    original.sh("test ! -e /mine");
}

#[test]
fn a_clone_of_a_stopped_sandbox_is_sparse_and_outlives_it() {
    let home = Home::new();
    let original = home.create(&["--upper", "disk"], &home.busybox());
    original.sh("echo prepared > /state");
    original.command("stop", &[]).ok();
    let clone = clone(&original, &[]).remove(0);
    original.command("rm", &[]).ok();

    clone.restart();
    assert_eq!(clone.sh("cat /state"), "prepared");
    let used = clone.command("usage", &["--json"]).json()["upper_bytes"].as_u64().unwrap();
    assert!(used < 16 << 20, "{used}");
}

#[test]
fn no_clone_stays_unless_all_of_them_boot() {
    let fail_once = r#"rm "$scratch/fail" 2>/dev/null && exit 1; exec "$real" "$@""#;
    let home = Home::new().wrap(Vmm::Qemu, fail_once).env("LAMINA_HOST_JAIL__USERS", "false");
    let original = home.create(&["--upper", "disk"], &home.busybox());
    std::fs::write(home.scratch("fail"), "").unwrap();
    original.command("clone", &["-n", "3"]).fails(1, "BOOT_FAILED");

    assert_eq!(home.lamina(&["sandbox", "ls", "-q"]).ok(), original.id);
    original.sh("echo thawed > /state && sync");
    original.command("rm", &["-f"]).ok();
    home.assert_nothing_left();
}

#[test]
#[ignore = "needs root"]
fn clones_share_their_blocks_on_xfs_as_root() {
    let home = Home::new();
    let image = home.scratch("xfs").display().to_string();
    Program::new("mkfs.xfs", &["-q", "-d", "file,size=4g", &image]).ok();
    let _mounted = home.mount(&["-o", "loop", &image]);
    let original = home.create(&["--upper", "disk"], &home.busybox());
    original.sh("dd if=/dev/zero of=/large bs=1M count=64 conv=fsync");
    original.command("stop", &[]).ok();

    let free =
        || rustix::fs::statvfs(home.path()).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
    let before = free();
    let clone = clone(&original, &[]).remove(0);
    assert_eq!(clone.sh("wc -c < /large"), (64 << 20).to_string());
    assert!(free() > before - (32 << 20));
}

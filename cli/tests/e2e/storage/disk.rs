//! What only a disk upper promises.

use crate::support::{Home, Sandbox, Vmm, eventually, on_both_vmms};

const MIB: u64 = 1 << 20;

fn used(sandbox: &Sandbox<'_>) -> u64 {
    sandbox.command("usage", &["--json"]).json()["upper_bytes"].as_u64().unwrap()
}

on_both_vmms!(a_disk_is_sparse_hidden_and_gives_blocks_back);
fn a_disk_is_sparse_hidden_and_gives_blocks_back(vmm: Vmm) {
    let home = Home::on(vmm);
    let sandbox = home.create(&["--upper", "disk:100g"], &home.busybox());
    let empty = used(&sandbox);
    assert!(empty < 8 * MIB, "{empty}");
    assert_eq!(
        sandbox.sh("find /dev -type b; grep ext4 /proc/mounts; ls -d /lost* /storage; true"),
        ""
    );

    sandbox.sh("dd if=/dev/zero of=/large bs=1M count=48 conv=fsync");
    assert!(used(&sandbox) >= empty + 48 * MIB);
    sandbox.sh("rm /large; sync");
    eventually("the blocks are given back", || used(&sandbox) < empty + 8 * MIB);
}

on_both_vmms!(synced_data_survives_a_killed_vmm);
fn synced_data_survives_a_killed_vmm(vmm: Vmm) {
    let home = Home::on(vmm);
    let sandbox = home.create(&["--upper", "disk"], &home.busybox());
    let hash = sandbox.sh("dd if=/dev/urandom of=/synced bs=1M count=2 conv=fsync; md5sum /synced");
    sandbox.exec(&["-d"], "while :; do cp /bin/busybox /unsynced; rm /unsynced; done").ok();
    sandbox.kill_vmm();
    assert_eq!(sandbox.stop_cause()["kind"], "crashed");
    sandbox.command("start", &[]).ok();
    assert_eq!(sandbox.sh("touch /writable && md5sum /synced"), hash);
}

/// Each file is the same noise from another offset, so a block in the wrong place shows.
#[test]
fn two_gibibytes_survive_a_restart_of_a_small_guest() {
    let each_file = |action: &str| {
        format!("set -e; for n in $(seq 128); do echo $n | cat - /noise | {action}; done")
    };
    let home = Home::new();
    let sandbox = home.create(&["-m", "256m", "--upper", "disk:3g"], &home.busybox());
    let noise = sandbox.sh("head -c 16777216 /dev/urandom | tee /noise | md5sum");
    sandbox.sh(&each_file("dd of=/$n bs=1M 2>/dev/null"));
    sandbox.restart();
    assert!(used(&sandbox) > 2048 * MIB);
    assert_eq!(sandbox.sh("md5sum < /noise"), noise);
    sandbox.sh(&each_file("cmp - /$n"));
}

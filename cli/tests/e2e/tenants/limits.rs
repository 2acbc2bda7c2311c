//! Quotas, and the host's folders.

use super::*;

#[test]
fn a_quota_holds_one_tenant_and_no_other() {
    let home = Home::new()
        .env("LAMINA_HOST_QUOTA__VCPUS", "1")
        .env("LAMINA_HOST_TENANTS__BOB__VCPUS", "2");
    let fleet = Fleet::start(home);
    let (ann, bob) = (fleet.with_token("ann"), fleet.with_token("bob"));
    let image = ann.busybox();
    let first = ann.create(&[], &image);
    ann.run(&[], &image, "true")
        .fails(125, "QUOTA_EXCEEDED")
        .expect(125, "`vcpus` is limited to 1");
    bob.run(&["--cpus", "2"], &image, "true").ok();

    first.command("stop", &[]).ok();
    let _second = ann.create(&[], &image);
    first.command("start", &[]).fails(1, "QUOTA_EXCEEDED");
    assert_eq!(first.inspect()["stop_cause"]["kind"], "requested");
}

#[test]
fn a_shared_root_can_be_each_tenants_own() {
    let home = Home::new();
    let folder = home.scratch("volumes/ann");
    fs::create_dir_all(&folder).unwrap();
    fs::create_dir_all(home.scratch("volumes/bob")).unwrap();
    fs::write(folder.join("file"), "hers").unwrap();
    let roots = format!("[{:?}]", home.scratch("volumes/{tenant}"));
    let fleet = Fleet::start(home.env("LAMINA_HOST_SHARED_ROOTS", roots));

    let (ann, bob, volume) =
        (fleet.with_token("ann"), fleet.with_token("bob"), format!("{}:/v", folder.display()));
    assert_eq!(ann.run(&["-v", &volume], &ann.busybox(), "cat /v/file").ok(), "hers");
    bob.run(&["-v", &volume], &bob.busybox(), "true").fails(125, "NOT_ALLOWED");
}

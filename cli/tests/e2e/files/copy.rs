//! `--file` and `sandbox cp`.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, symlink},
    },
    path::Path,
};

use crate::support::{Home, Program, Sandbox, Vmm, noise, on_both_vmms};

on_both_vmms!(trees_are_copied_both_ways);
fn trees_are_copied_both_ways(vmm: Vmm) {
    let home = Home::on(vmm);
    let script = home.scratch("script");
    fs::write(&script, "#!/bin/sh\nstat -c %a:%U /opt/new/run /data/run /etc/hosts\n").unwrap();
    fs::set_permissions(&script, Permissions::from_mode(0o750)).unwrap();
    let at = |path| format!("--file={}:{path}", text(&script));
    let flags =
        ["-u", "app", "--tmpfs", "/data", &at("/opt/new/run"), &at("/data/run"), &at("/etc/hosts")];
    let sandbox = home.create(&flags, &home.busybox());
    // The first command is itself one of the files, which lie over the mounts.
    assert_eq!(sandbox.command("exec", &["--", "/opt/new/run"]).ok(), "750:app\n750:app\n750:app");

    check_a_round_trip(&sandbox);
    check_single_files(&sandbox);
    check_that_nothing_lands_outside(&sandbox);
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn cp(sandbox: &Sandbox<'_>, source: &str, destination: &str) -> Program {
    sandbox.home.lamina(&["sandbox", "cp", source, destination])
}

/// Each entry's name, type, mode, link count, time and target, and each file's hash.
fn describe(tree: &Path) -> String {
    let script = "cd \"$0\"; { find . -printf '%p %y %m %n %Ts %l\\n'; find . -type f -exec md5sum {} +; } | sort";
    Program::new("sh", &["-c", script, text(tree)]).env("LC_ALL", "C").ok()
}

fn check_a_round_trip(sandbox: &Sandbox<'_>) {
    let (tree, back) = (sandbox.home.scratch("tree"), sandbox.home.scratch("back"));
    let deep = tree.join("d".repeat(120)).join(OsStr::from_bytes(b"caf\xe9 \n"));
    fs::create_dir_all(&deep).unwrap();
    fs::create_dir(tree.join("empty")).unwrap();
    fs::write(deep.join("data"), noise(1, 1 << 20)).unwrap();
    fs::hard_link(deep.join("data"), tree.join("hard")).unwrap();
    fs::set_permissions(tree.join("hard"), Permissions::from_mode(0o751)).unwrap();
    symlink(".././/dangling/", tree.join("soft")).unwrap();
    Program::new("find", &[text(&tree), "-exec", "touch", "-hd", "@1500000000", "{}", "+"]).ok();

    cp(sandbox, text(&tree), &sandbox.at("/tmp")).ok();
    assert_eq!(sandbox.sh("stat -c %a:%h:%U:%Y /tmp/tree/hard"), "751:2:app:1500000000");
    assert_eq!(sandbox.sh("stat -c %a:%U /tmp"), "1777:root");
    cp(sandbox, &sandbox.at("/tmp/tree"), text(&back)).ok();
    assert_eq!(describe(&back), describe(&tree));
}

fn check_single_files(sandbox: &Sandbox<'_>) {
    let (local, back) = (sandbox.home.scratch("one"), sandbox.home.scratch("other"));
    fs::write(&local, "content").unwrap();
    cp(sandbox, text(&local), &sandbox.at("/tmp/renamed")).args(&["--chown", "7:8"]).ok();
    assert_eq!(sandbox.sh("stat -c %u:%g /tmp/renamed"), "7:8");
    cp(sandbox, &sandbox.at("/tmp/renamed"), text(&back)).ok();
    assert_eq!(fs::read(&back).unwrap(), b"content");

    cp(sandbox, &sandbox.at("/absent"), text(&back)).fails(1, "FILE_NOT_FOUND");
    assert_eq!(fs::read(&back).unwrap(), b"content");
}

/// A workload plants links to the user's files with one copy, and writes to their names with the next.
fn check_that_nothing_lands_outside(sandbox: &Sandbox<'_>) {
    let (outside, destination) =
        (sandbox.home.scratch("outside"), sandbox.home.scratch("destination"));
    fs::create_dir(&outside).unwrap();
    fs::create_dir(&destination).unwrap();
    fs::write(outside.join("file"), "the user's").unwrap();
    let before = describe(&outside);

    let copy_out = || cp(sandbox, &sandbox.at("/tmp/out"), text(&destination));
    sandbox.sh(&format!(
        "mkdir /tmp/out; cd /tmp/out; ln -s {0} folder; ln -s {0}/file file",
        text(&outside)
    ));
    copy_out().ok();
    assert!(destination.join("out/folder").is_symlink());
    sandbox.sh("cd /tmp/out; rm *; mkdir folder; echo planted | tee file folder/file folder/new");
    copy_out().fails(1, "out/folder: a file or a link is in the way");
    fs::remove_file(destination.join("out/folder")).unwrap();
    copy_out().ok();
    assert_eq!(fs::read(destination.join("out/file")).unwrap(), b"planted\n");
    assert_eq!(describe(&outside), before);
}

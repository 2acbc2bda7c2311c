//! Folders of the host, and of the guest's memory.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use crate::support::{Home, Vmm, files_under, on_both_vmms};

fn folder(home: &Home, name: &str) -> PathBuf {
    let folder = home.scratch(name);
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("file"), name).unwrap();
    folder
}

on_both_vmms!(a_volume_is_live_both_ways);
fn a_volume_is_live_both_ways(vmm: Vmm) {
    let home = Home::on(vmm);
    let shared = folder(&home, "a,b c");
    let volume = format!("{}:/scratch/work", shared.display());
    let sandbox = home.create(&["-v", &volume, "--tmpfs", "/scratch:1m"], &home.busybox());

    assert_eq!(sandbox.sh("cd /scratch/work; mkdir new; echo guest > new/file; cat file"), "a,b c");
    assert_eq!(fs::read_to_string(shared.join("new/file")).unwrap(), "guest\n");
    fs::write(shared.join("later"), "host").unwrap();
    assert_eq!(sandbox.sh("cat /scratch/work/later"), "host");

    let fill = "cat /dev/zero > /scratch/fill; stat -c %s /scratch/fill";
    assert_eq!(sandbox.sh(fill), "1048576");
    sandbox.command("rm", &["-f"]).ok();
    home.assert_nothing_left();
    assert_eq!(files_under(&shared).len(), 3);
}

on_both_vmms!(a_read_only_volume_stays_so_when_it_is_remounted);
fn a_read_only_volume_stays_so_when_it_is_remounted(vmm: Vmm) {
    let home = Home::on(vmm);
    let shared = folder(&home, "shared");
    let script = "
        cd /ro
        mount -o remount,bind,rw /ro && grep -c '/ro virtiofs rw' /proc/mounts
        for change in 'echo > file' 'touch new' 'rm file' 'mkdir new' 'chmod 777 file' 'mv file new'; do
            sh -c \"$change\" 2>&1 | grep -c 'Read-only file system'
        done | xargs
    ";
    let volume = format!("{}:/ro:ro", shared.display());
    assert_eq!(home.run(&["-v", &volume], &home.busybox(), script).ok(), "1\n1 1 1 1 1 1");
    assert_eq!(files_under(&shared), [shared.join("file")]);
    assert_eq!(fs::read_to_string(shared.join("file")).unwrap(), "shared");
}

on_both_vmms!(no_link_leads_out_of_a_volume);
fn no_link_leads_out_of_a_volume(vmm: Vmm) {
    let home = Home::on(vmm);
    let (shared, private) = (folder(&home, "shared"), folder(&home, "private"));
    symlink(&private, shared.join("absolute")).unwrap();
    symlink("../private", shared.join("relative")).unwrap();
    let script = "
        cd /v; ln -s ../private mine
        for way in absolute relative mine ../private; do cat $way/file; echo > $way/new; done
        cat file
    ";
    let volume = format!("{}:/v", shared.display());
    assert_eq!(home.run(&["-v", &volume], &home.busybox(), script).ok(), "shared");
    assert_eq!(files_under(&private), [private.join("file")]);
}

#[test]
fn only_folders_under_the_operators_roots_are_shared() {
    let home = Home::new();
    let (allowed, private) = (folder(&home, "root/allowed"), folder(&home, "root-private"));
    symlink(&private, allowed.join("link")).unwrap();
    let roots = format!("[{:?}]", home.scratch("root"));
    let home = home.env("LAMINA_HOST_SHARED_ROOTS", roots);
    let image = home.busybox();
    let run = |flag, value: String| home.run(&[flag, &value], &image, "cat /v/file");

    let outside = [&private, &allowed.join("link"), &allowed.join("../../root-private")];
    for path in outside.map(|path| path.display().to_string()) {
        run("-v", format!("{path}:/v")).fails(125, "NOT_ALLOWED");
        run("--upper", format!("dir:{path}")).fails(125, "NOT_ALLOWED");
    }
    run("-v", format!("{}/absent:/v", allowed.display())).fails(125, "No such file");
    run("-v", format!("{}/file:/v", allowed.display())).fails(125, "not a folder");
    assert_eq!(run("-v", format!("{}:/v", allowed.display())).ok(), "root/allowed");
}

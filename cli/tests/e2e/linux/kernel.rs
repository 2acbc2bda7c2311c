//! The guest kernel's configuration, and our patches to it.

use std::fs;

use serde_json::json;
use tar::EntryType;

use crate::support::{Home, Image, Layer, Program, Vmm, on_both_vmms};

fn compile(home: &Home, flags: &[&str], source: &str) -> Vec<u8> {
    let out = home.scratch("program");
    let gcc = Program::new("gcc", &["-static", "-x", "c", "-", "-o", out.to_str().unwrap()]);
    gcc.args(flags).stdin(source).ok();
    fs::read(out).unwrap()
}

on_both_vmms!(the_usual_system_calls_devices_and_32_bit_programs_work);
fn the_usual_system_calls_devices_and_32_bit_programs_work(vmm: Vmm) {
    let home = Home::on(vmm);
    let exit_32 = r#"void _start(void) { __asm__("int $0x80" : : "a"(1), "b"(32)); }"#;
    let programs = Layer::new()
        .program("features", compile(&home, &[], include_str!("features.c")))
        .program("old", compile(&home, &["-m32", "-nostdlib", "-fno-pic"], exit_32));
    let script = "set -e; /features; /old || echo $?
        ip link add b type bridge; ip link add v type veth; ip rule add fwmark 1 table 7
        truncate -s 4M /disk; mke2fs -F /disk > /dev/null; mount -o loop /disk /root; ls /root";
    let image = home.layout(&Image::busybox().layer(programs)).name();
    assert_eq!(home.run(&[], &image, script).ok(), "32\nlost+found");
}

on_both_vmms!(a_breakpoint_changes_one_process_and_no_blob);
fn a_breakpoint_changes_one_process_and_no_blob(vmm: Vmm) {
    // Reading the byte first maps the image's own page.
    let script = r#"set -e
        before=$(md5sum < /bin/busybox)
        sleep 1000 & one=$!; sleep 1000 & other=$!; sleep 1
        at=$((0x$(head -1 /proc/$one/maps | cut -d- -f1) + 1))
        peek() { dd if=/proc/$1/mem bs=1 skip=$at count=2 2> /dev/null; echo; }
        peek $one
        printf '!' | dd of=/proc/$one/mem bs=1 seek=$at conv=notrunc
        peek $one; peek $other
        [ "$(md5sum < /bin/busybox)" = "$before" ]; kill $one $other"#;
    let home = Home::on(vmm);
    assert_eq!(home.run(&[], &home.busybox(), script).ok(), "EL\n!L\nEL");
    assert!(!home.lamina(&["cache", "scrub"]).ok().contains("damaged"));
}

on_both_vmms!(files_of_the_image_read_and_map_as_any_others_do);
fn files_of_the_image_read_and_map_as_any_others_do(vmm: Vmm) {
    let home = Home::on(vmm);
    let content = |size: usize, is_sparse: bool| {
        let is_hole = |at: usize| is_sparse && at / (256 << 10) % 3 == 1;
        let byte =
            |at| if is_hole(at) { 0 } else { 1 + u8::try_from((at + at / 4096) % 251).unwrap() };
        Vec::from_iter((0..size).map(byte))
    };
    let layer = Layer::new()
        .program("mappings", compile(&home, &["-O1"], include_str!("mappings.c")))
        .file("f-short", content(100, false))
        .file("f-pages", content(2 * 4096, false))
        .file("f-long", content((3 << 20) + 5, false))
        .file("f-sparse", content((3 << 20) + 5, true))
        .file("f-sparse-at-its-end", content(400 << 10, true));
    let image = home.layout(&Image::busybox().layer(layer)).name();
    for rootfs in ["merged", "stacked"] {
        home.run(&["--rootfs", rootfs], &image, "/mappings /f-*").ok();
    }
}

/// A folder's last name ends where the next inode begins, with or without a zero between.
#[test]
fn folders_of_every_size_are_searched_and_take_no_page_cache() {
    const FOLDERS: usize = 255;
    let mut layer = Layer::new();
    for length in 1..=FOLDERS {
        let folder = format!("tree/{length}");
        layer = layer.folder(&folder).file(&format!("{folder}/{}", "x".repeat(length)), "");
    }
    let script = r#"set -e
        cached() { awk '/^(Cached|Buffers):/ { kib += $2 } END { print kib }' /proc/meminfo; }
        before=$(cached); name=
        for length in $(seq 255); do
            [ ! -e /tree/$length/y ]; [ -z "$name" ] || [ ! -e /tree/$length/$name ]
            name=x$name; [ -f /tree/$length/$name ]
        done
        find /tree -type f | wc -l; echo $(($(cached) - before)); uname -r"#;
    let home = Home::new();
    let image = home.layout(&Image::busybox().layer(layer)).name();
    let said = home.run(&["--upper", "tmpfs"], &image, script).ok();
    let [files, kibibytes, release] = Vec::from_iter(said.lines())[..] else { panic!("{said}") };
    assert_eq!(files, FOLDERS.to_string());
    // Only this release has the patch that reads folders in place.
    let pages_allowed = if release.starts_with("6.12.") { FOLDERS / 8 } else { 2 * FOLDERS };
    assert!(kibibytes.parse::<usize>().unwrap() <= 4 * pages_allowed, "{said}");
}

#[test]
fn an_open_file_of_the_image_shows_what_is_then_written_to_it() {
    let home = Home::new();
    let image = home.layout(&Image::busybox().layer(Layer::new().file("f", "one\ntwo\n"))).name();
    let script = "exec 3< /f; read first <&3; printf 'ONE\nTWO\n' 1<> /f; read second <&3; echo $first $second";
    assert_eq!(home.run(&[], &image, script).ok(), "one TWO");
}

#[test]
fn changing_a_sparse_file_of_the_image_keeps_its_holes() {
    let home = Home::new();
    let map = "32 GNU.sparse.size=300000000000\n37 GNU.sparse.map=0,4,299999999996,4\n";
    let layer =
        Layer::new().entry(EntryType::XHeader, "pax", map.as_bytes(), |_| {}).file("f", "headtail");
    let script = "printf H | dd of=/f conv=notrunc 2> /dev/null; head -c 4 /f
        dd if=/f bs=4 skip=74999999999 2> /dev/null; echo; du -m /f | cut -f1";
    let said = home.run(&[], &home.layout(&Image::busybox().layer(layer)).name(), script).ok();
    let (text, mebibytes) = said.split_once('\n').unwrap();
    assert!(text == "Headtail" && mebibytes.parse::<u32>().unwrap() <= 4, "{said}");
}

#[test]
fn the_folder_of_a_volume_is_there_and_not_in_a_commit() {
    let home = Home::new();
    let image =
        Image::busybox().config(json!({ "Volumes": { "/var/data": {}, "/etc/passwd/x": {} } }));
    let sandbox = home.create(&[], &home.layout(&image).name());
    assert_eq!(sandbox.sh("stat -c '%A %u' /var/data"), "drwxr-xr-x 0");
    sandbox.command("commit", &["saved"]).ok();
    let look = home.run(&["--mount-image", "saved:/saved"], &home.busybox(), "ls /saved");
    assert_eq!(look.ok(), "bin\netc\nroot\ntmp");
}

//! The packed device: one for any number of layers, made of the cache's files, read in place.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use lamina_blobstore::Digest;

use crate::support::{Home, Image, Layer, Sandbox, Vmm, files_under, noise, on_both_vmms};

const LAYERS: usize = 40;
const LARGE_FILES: u64 = 5;
const LARGE_FILE_BYTES: usize = 10 << 20;

on_both_vmms!(forty_layers_are_read_in_place_from_the_cache);
fn forty_layers_are_read_in_place_from_the_cache(vmm: Vmm) {
    let home = Home::on(vmm);
    let large = (0..LARGE_FILES).fold(Layer::new(), |layer, n| {
        layer.file(&format!("large/{n}"), noise(n, LARGE_FILE_BYTES))
    });
    let large: Vec<u8> = large.into();
    let diff_id = Digest::of(&large);
    let image = (2..LAYERS).fold(Image::busybox().encoded_layer("", large, diff_id), |image, n| {
        image.layer(Layer::new().file(&format!("from/{n}"), "").file("topmost", n.to_string()))
    });
    let image = home.lamina(&["image", "pull", &home.layout(&image).name()]).ok();
    let blobs = home.layer_files(&image);
    let cache = files_under(&home.path().join("cache"));
    let digests = || Vec::from_iter(cache.iter().map(|file| Digest::of(&fs::read(file).unwrap())));
    let before = digests();

    for (rootfs, ranges) in [("stacked", LAYERS), ("merged", 1)] {
        let sandbox = home.create(&["--rootfs", rootfs], &image);
        let seen = sandbox.sh("ls /sys/block | grep -c ^pmem; ls /sys/block | grep -c ^dm-; ls /from | wc -l; cat /topmost");
        assert_eq!(seen, format!("1\n{ranges}\n{}\n{}", LAYERS - 2, LAYERS - 1));
        check_the_vmm(&sandbox, vmm, &blobs);
        check_that_reads_skip_the_page_cache(&sandbox);

        let scribble = "mkdir /d && mount -t devtmpfs none /d && yes | dd of=/d/pmem0 bs=4k count=64 iflag=fullblock conv=fsync";
        let written = sandbox.exec(&[], scribble).output();
        assert!(
            written.stderr.contains("records out") || written.stderr.contains("stopped"),
            "{}",
            written.stderr
        );
        sandbox.command("rm", &["--force"]).ok();
        assert_eq!(digests(), before);
    }
    home.assert_nothing_left();
}

fn check_the_vmm(sandbox: &Sandbox<'_>, vmm: Vmm, blobs: &[PathBuf]) {
    let process = PathBuf::from(format!("/proc/{}", sandbox.inspect()["vmm_pid"]));
    let line = fs::read_to_string(process.join("cmdline")).unwrap();
    assert!(line.contains(vmm.name()) && !line.contains("--disable-sandbox"), "{line}");

    let maps = fs::read_to_string(process.join("maps")).unwrap();
    for blob in blobs {
        let is_blob =
            |line: &str| line.contains(" r--s ") && line.ends_with(blob.to_str().unwrap());
        assert!(maps.lines().any(is_blob), "{} is not in:\n{maps}", blob.display());
    }

    // A pack would be a second copy of the large layer, in the home or in a file that the VMM holds.
    let home = sandbox.home.path();
    let held = fs::read_dir(process.join("fd")).unwrap().map(|entry| entry.unwrap().path());
    let largest = fs::metadata(&blobs[1]).unwrap();
    for file in files_under(home).into_iter().chain(held) {
        let is_guest_memory = fs::read_link(&file)
            .is_ok_and(|target| target.to_string_lossy().contains("crosvm_guest"));
        let Ok(found) = fs::metadata(&file) else { continue };
        let is_copy = found.blocks() * 512 >= largest.len() && found.ino() != largest.ino();
        assert!(!is_copy || is_guest_memory, "{} is as large as a pack", file.display());
    }
}

fn check_that_reads_skip_the_page_cache(sandbox: &Sandbox<'_>) {
    let script =
        "cached() { awk '/^(Cached|Buffers):/ { kib += $2 } END { print kib }' /proc/meminfo; }
        before=$(cached); cat /large/* | wc -c; echo $(($(cached) - before))";
    let output = sandbox.sh(script);
    let (read, growth_kib) = output.split_once('\n').unwrap();
    assert_eq!(read.parse(), Ok(LARGE_FILES * LARGE_FILE_BYTES as u64));
    assert!(
        growth_kib.parse::<i64>().unwrap() * 1024 < 2_000_000,
        "the page cache grew by {growth_kib} KiB"
    );
}

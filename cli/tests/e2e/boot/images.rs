//! Images: where they come from, what is done only once, and what the guest sees of them.

use std::fs;

use lamina_types::Digest;
use serde_json::json;

use crate::support::{
    Home, Image, Layer, Outcome, Program, REFERENCE, Registry, Vmm, assert_same_tree, files_under,
    noise, on_both_vmms, reference_layout,
};

/// Which of `layers` a run says that it has converted, and which fetched.
fn work_done(run: &Outcome, layers: &[String]) -> [Vec<bool>; 2] {
    let short = |digest: &String| digest["sha256:".len()..][..12].to_owned();
    ["converted", "fetched"].map(|verb| {
        layers
            .iter()
            .map(|layer| run.stderr.contains(&format!("{verb} {}", short(layer))))
            .collect()
    })
}

on_both_vmms!(a_layer_is_converted_once_and_straight_into_the_cache);
fn a_layer_is_converted_once_and_straight_into_the_cache(vmm: Vmm) {
    // On a disk with little room, layers are fetched after their conversion.
    let (home, registry) =
        (Home::on(vmm).env("LAMINA_HOST_CACHE__MIN_FREE", "0B"), Registry::start());
    let [first, second] = ["first", "second"]
        .map(|name| home.layout(&Image::busybox().layer(Layer::new().file("name", name))));
    let [first_name, second_name] = [(&first, "first"), (&second, "second")]
        .map(|(layout, name)| registry.push(&layout.name(), name));
    let run = |image| home.run(&[], image, "cat /name").output().expect(0, "");
    let take_chunks_away = || {
        let chunks = files_under(&home.path().join("store"))
            .into_iter()
            .filter(|file| file.iter().any(|part| part == "chunks"));
        assert!(chunks.map(|chunk| fs::remove_file(chunk).unwrap()).count() > 0);
    };

    let cold = run(&first_name);
    assert_eq!(cold.stdout, "first");
    assert_eq!(work_done(&cold, &first.layers), [[true, true], [false; 2]], "{}", cold.stderr);

    let sibling = run(&second_name);
    assert_eq!(sibling.stdout, "second");
    assert_eq!(
        work_done(&sibling, &second.layers),
        [[false, true], [false; 2]],
        "{}",
        sibling.stderr
    );
    let downloads_base =
        |line: &&String| line.contains("\"GET ") && line.contains(&first.layers[0]);
    assert_eq!(registry.requests().iter().filter(downloads_base).count(), 1);

    drop(registry);
    take_chunks_away();
    let warm = run(&second_name);
    assert_eq!(warm.stdout, "second");
    assert!(!warm.stderr.contains("fetched"), "{}", warm.stderr);
}

#[test]
#[ignore = "needs root"]
fn the_reference_tree_is_what_umoci_unpacks_as_root() {
    let home = Home::new().with_reference();
    let (image, bundle) =
        (format!("{}:latest", reference_layout().display()), home.scratch("bundle"));
    Program::new("umoci", &["unpack", "--image", &image, bundle.to_str().unwrap()]).ok();
    home.lamina(&["image", "pull", "--pull", "never", REFERENCE]).ok();
    assert_same_tree(&home.create(&[], REFERENCE), "/", &bundle.join("rootfs"));
    for blob in home.layer_files(REFERENCE) {
        Program::new("fsck.erofs", &["--extract", blob.to_str().unwrap()]).ok();
    }
}

on_both_vmms!(root a_layered_tree_is_what_umoci_unpacks_as_root);
fn a_layered_tree_is_what_umoci_unpacks_as_root(vmm: Vmm) {
    let lower = Layer::new()
        .folder("a")
        .file("a/gone", "")
        .file("a/kept", noise(1, 70_000))
        .hardlink("a/twin", "a/kept");
    let lower =
        lower.folder("b").file("b/hidden", "").xattr("user.note", b"\0\x01").file("noted", "x");
    let upper = Layer::new()
        .folder("a")
        .file("a/.wh.gone", "")
        .folder("b")
        .file("b/.wh..wh..opq", "")
        .symlink("b/link", "../a");
    let upper = upper.entry(tar::EntryType::Regular, "owned", b"x", |header| {
        header.set_uid(70_000);
        header.set_mode(0o4711);
    });
    let home = Home::on(vmm);
    let layout = home.layout(&Image::busybox().layer(lower).layer(upper));
    let (image, bundle) = (format!("{}:latest", layout.path.display()), home.scratch("bundle"));
    Program::new("umoci", &["unpack", "--image", &image, bundle.to_str().unwrap()]).ok();
    for rootfs in ["merged", "stacked"] {
        assert_same_tree(
            &home.create(&["--rootfs", rootfs], &layout.name()),
            "/",
            &bundle.join("rootfs"),
        );
    }
}

#[test]
fn every_local_form_of_an_image_gives_the_same_blobs() {
    let home = Home::new();
    let top: Vec<u8> = Layer::new().file("top", noise(2, 600_000)).into();
    let gzipped = home.layout(&Image::busybox().layer(top.clone())).name();
    let zstd = Image::busybox().encoded_layer(
        "+zstd",
        zstd::encode_all(&top[..], 1).unwrap(),
        Digest::of(&top),
    );
    let [oci, docker] = ["oci-archive", "docker-archive"].map(|form| {
        let archive = format!("{form}:{}", home.scratch(form).display());
        Program::new("skopeo", &["--insecure-policy", "copy", "--quiet", &gzipped, &archive]).ok();
        archive
    });

    let sources =
        [("gzip", gzipped), ("zstd", home.layout(&zstd).name()), ("oci", oci), ("docker", docker)];
    let blobs = sources.map(|(name, source)| {
        home.lamina(&["image", "pull", "--name", name, &source]).ok();
        home.layer_files(name)
    });
    assert!(blobs.iter().all(|files| *files == blobs[0]), "{blobs:#?}");

    home.lamina(&["image", "rm", "gzip", "unknown", "zstd"]).fails(1, "IMAGE_NOT_FOUND");
    let listed = home.lamina(&["image", "ls", "--json"]).json();
    let names: Vec<_> = listed.as_array().unwrap().iter().map(|image| &image["name"]).collect();
    assert_eq!(
        json!(names),
        json!(["docker.io/library/docker:latest", "docker.io/library/oci:latest"])
    );
}

#[test]
fn convert_writes_the_blob_that_a_pull_does_or_nothing() {
    let home = Home::new();
    let layout = home.layout(&Image::busybox());
    let (layer, out) = (layout.blob(&layout.layers[0]), home.scratch("out/layer.erofs"));
    fs::create_dir(home.scratch("out")).unwrap();
    let convert = |layer: &str| home.lamina(&["convert", "--json", layer, out.to_str().unwrap()]);

    assert_eq!(convert(layer.to_str().unwrap()).json()["digest"], layout.layers[0]);
    Program::new("fsck.erofs", &["--extract", out.to_str().unwrap()]).ok();
    convert("-").stdin(&fs::read(&layer).unwrap()[..100_000]).fails(1, "cannot convert");

    let image = home.lamina(&["image", "pull", &layout.name()]).ok();
    assert!(fs::read(&out).unwrap() == fs::read(&home.layer_files(&image)[0]).unwrap());
    assert_eq!(files_under(&home.scratch("out")), [out]);
}

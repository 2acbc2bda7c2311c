//! Pulling from a real registry, and the `image` commands.

use std::fs;

use lamina_types::Digest;
use serde_json::{Value, json};

use crate::support::{Home, Image, Layer, Program, Registry, Server, files_under};

/// "ann:hunter2" in base64, as `docker login` writes it.
pub const LOGIN: &str = "YW5uOmh1bnRlcjI=";

fn saying(word: &str) -> Image {
    Image::busybox().layer(Layer::new().file("word", word))
}

fn skopeo_copy(flags: &[&str], source: &str, reference: &str) {
    Program::new("skopeo", &["--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"])
        .args(flags)
        .args(&[source, &format!("docker://{reference}")])
        .ok();
}

fn names(home: &Home) -> Vec<Value> {
    let images = home.lamina(&["image", "ls", "--json"]).json();
    images.as_array().unwrap().iter().map(|image| image["name"].clone()).collect()
}

#[test]
fn images_are_listed_inspected_and_removed() {
    let (home, registry) = (Home::new(), Registry::start());
    let layout = home.layout(&saying("one").config(json!({"Env": ["A=1"]})));
    let [first, second] = ["a/app:1", "b/app:2"].map(|name| registry.push(&layout.name(), name));
    for name in [&second, &first] {
        assert_eq!(home.lamina(&["image", "pull", name]).ok(), layout.digest);
    }
    assert_eq!(names(&home), [first.as_str(), &second]);
    assert!(home.lamina(&["image", "ls"]).ok().contains(&first));

    let image = home.lamina(&["image", "inspect", &layout.digest]).json();
    assert_eq!(image["platform"], "linux/amd64");
    assert_eq!(image["config"]["config"]["Env"], json!(["A=1"]));
    let layers = image["layers"].as_array().unwrap().iter().map(|layer| &layer["digest"]);
    assert_eq!(json!(Vec::from_iter(layers)), json!(layout.layers));

    home.lamina(&["image", "rm", &first]).ok();
    assert_eq!(names(&home), [second.as_str()]);
    home.lamina(&["image", "inspect", &first]).fails(1, "IMAGE_NOT_FOUND");
    home.lamina(&["image", "rm", &first]).fails(1, "IMAGE_NOT_FOUND");
}

#[test]
fn the_pull_policy_decides_when_the_registry_is_asked() {
    let (home, registry) = (Home::new(), Registry::start());
    let old = home.layout(&saying("old"));
    let name = registry.push(&old.name(), "app:1");
    home.run(&["--pull", "never"], &name, "cat /word").fails(125, "IMAGE_NOT_FOUND");
    assert_eq!(home.run(&[], &name, "cat /word").ok(), "old");

    registry.push(&home.layout(&saying("new")).name(), "app:1");
    assert_eq!(home.run(&[], &name, "cat /word").ok(), "old");
    assert_eq!(home.run(&["--pull", "always"], &name, "cat /word").ok(), "new");
    let pinned = format!("{}/app@{}", registry.address, old.digest);
    assert_eq!(home.run(&[], &pinned, "cat /word").ok(), "old");
}

#[test]
fn docker_manifests_and_zstd_layers_give_the_same_blobs() {
    let home = Home::new();
    let source = home.layout(&saying("same")).name();
    let formats: [&[&str]; 3] =
        [&[], &["--format=v2s2"], &["--dest-compress-format=zstd", "--dest-compress"]];
    let images = formats.map(|flags| {
        // In one registry, skopeo would reuse the gzip layers in place of zstd ones.
        let registry = Registry::start();
        let name = format!("{}/app:1", registry.address);
        skopeo_copy(flags, &source, &name);
        home.lamina(&["image", "pull", &name]).ok();
        home.lamina(&["image", "inspect", &name]).json()
    });
    let [oci, docker, zstd] = &images;
    assert_ne!(docker["digest"], oci["digest"]);
    assert_ne!(zstd["layers"][1]["digest"], oci["layers"][1]["digest"]);
    for image in [docker, zstd] {
        assert_eq!(image["layers"][1]["blob_id"], oci["layers"][1]["blob_id"]);
    }
}

#[test]
fn platform_chooses_among_the_entries_of_an_index() {
    let (home, registry) = (Home::new(), Registry::start());
    let folder = home.scratch("multi");
    let entry = |kind: &str, bytes: &[u8]| {
        let media_type = format!("application/vnd.oci.image.{kind}.v1+json");
        json!({"mediaType": media_type, "digest": Digest::of(bytes), "size": bytes.len()})
    };
    let entries =
        [("amd64", "v3"), ("arm64", "v8"), ("amd64", "")].map(|(architecture, variant)| {
            let layout = saying(&format!("{architecture}{variant}")).write(&folder);
            let mut entry = entry("manifest", &fs::read(layout.blob(&layout.digest)).unwrap());
            entry["platform"] =
                json!({"os": "linux", "architecture": architecture, "variant": variant});
            entry
        });
    let index = |entries: &[Value]| {
        let media_type = "application/vnd.oci.image.index.v1+json";
        json!({"schemaVersion": 2, "mediaType": media_type, "manifests": entries})
            .to_string()
            .into_bytes()
    };
    let list = index(&entries);
    fs::write(folder.join("blobs/sha256").join(Digest::of(&list).hex()), &list).unwrap();
    fs::write(folder.join("index.json"), index(&[entry("index", &list)])).unwrap();
    let name = format!("{}/multi:1", registry.address);
    skopeo_copy(&["--all", "--preserve-digests"], &format!("oci:{}", folder.display()), &name);

    let pull = |platform| home.lamina(&["image", "pull", "--platform", platform, &name]);
    assert_eq!(pull("linux/arm64").ok(), entries[1]["digest"]);
    assert_eq!(home.lamina(&["image", "inspect", &name]).json()["platform"], "linux/arm64");
    pull("linux/s390x").fails(1, "only for: linux/amd64, linux/amd64/v3, linux/arm64");

    let never = |platform| pull(platform).args(&["--pull", "never"]);
    never("linux/aarch64/v9").ok();
    never("linux/amd64").fails(1, "only for linux/arm64");

    // Another platform's image does not count as present, and keeps the name too.
    assert_eq!(home.run(&[], &name, "cat /word").ok(), "amd64");
    assert_eq!(never("linux/arm64").ok(), entries[1]["digest"]);
    assert_eq!(home.run(&["--platform", "linux/amd64/v3"], &name, "cat /word").ok(), "amd64v3");

    // A commit is not the registry's, even under its name, so no pull for another platform ends it.
    let committed = home.create(&[], &name).command("commit", &[&name]).ok();
    pull("linux/arm64").ok();
    assert_eq!(never("linux/amd64").ok(), committed);
}

/// A registry that admits only `ann`, and the name of an image in it.
pub fn private_registry(home: &Home) -> (Registry, String) {
    let users = home.scratch("htpasswd");
    fs::write(&users, Program::new("htpasswd", &["-Bbn", "ann", "hunter2"]).ok()).unwrap();
    let registry = Registry::with(&[
        ("REGISTRY_AUTH", "htpasswd"),
        ("REGISTRY_AUTH_HTPASSWD_REALM", "private"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", users.to_str().unwrap()),
    ]);
    let name = format!("{}/private:1", registry.address);
    skopeo_copy(&["--dest-creds=ann:hunter2"], &home.layout(&saying("private")).name(), &name);
    (registry, name)
}

pub fn log_in(home: &Home, folder: &str, registry: &Registry, login: &str) {
    let config = json!({"auths": {&registry.address: {"auth": login}}});
    fs::create_dir_all(home.scratch(folder)).unwrap();
    fs::write(home.scratch(folder).join("config.json"), config.to_string()).unwrap();
}

#[test]
fn docker_login_opens_a_private_registry_and_leaves_no_trace() {
    let home = Home::new().env("LAMINA_LOG", "debug");
    let (registry, name) = private_registry(&home);
    home.lamina(&["image", "pull", &name]).fails(1, "REGISTRY_DENIED");
    log_in(&home, "docker", &registry, "YW5uOndyb25n");
    home.lamina(&["image", "pull", &name]).fails(1, "REGISTRY_DENIED");

    log_in(&home, "docker", &registry, LOGIN);
    // A small disk, since all of it is searched below.
    let create = ["sandbox", "create", "--name", "guest", "--upper", "disk:16m", &name];
    let created = home.lamina(&create).output().expect(0, "");
    let script = "cat /word /proc/cmdline /proc/1/environ; env";
    let guest = home.lamina(&["sandbox", "exec", "guest", "--", "sh", "-c", script]).ok();
    assert!(guest.starts_with("private"), "{guest}");
    let copy = format!("{}/copy:1", registry.address);
    let pushed = home.lamina(&["image", "push", &name, &copy]).output().expect(0, "");

    let read = |file| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let files = files_under(home.path()).into_iter().map(read);
    for text in files.chain([created.stderr, pushed.stderr, guest]) {
        assert!(!text.contains("hunter2") && !text.contains(LOGIN));
    }
}

#[test]
fn the_cli_brings_its_own_credentials_to_a_server() {
    let home = Home::new();
    let (registry, name) = private_registry(&home);
    let server = Server::start(&home);
    log_in(&home, "caller", &registry, LOGIN);
    let pull = || home.lamina(&["image", "pull", &name]);

    pull().env("DOCKER_CONFIG", home.scratch("caller")).ok();
    pull().fails(1, "REGISTRY_DENIED");
    assert!(!server.process.stderr().contains("hunter2"));
}

#[test]
fn a_mirror_in_the_homes_settings_stands_in_for_its_registry() {
    let (home, origin, mirror) = (Home::new(), Registry::start(), Registry::start());
    let layout = home.layout(&saying("mirrored"));
    mirror.push(&layout.name(), "cache/app:1");
    let settings =
        format!("[registries.{:?}]\nmirrors = ['{}/cache']", origin.address, mirror.address);
    fs::create_dir_all(home.path()).unwrap();
    fs::write(home.path().join("builder.toml"), settings).unwrap();

    let name = format!("{}/app:1", origin.address);
    assert_eq!(home.lamina(&["image", "pull", &name]).ok(), layout.digest);
    assert_eq!(names(&home), [name]);
}

#[test]
fn a_fleet_gets_each_manifest_once() {
    let (home, registry) = (Home::new(), Registry::start());
    let builders = ["builder-0", "builder-1"];
    let _builders = builders.map(|name| home.builder(name).serve());
    let (_host, client) = (home.host(&builders).serve(), home.client());
    let count = |method| {
        let is_ours = |line: &&String| line.contains("lamina/") && line.contains("/manifests/");
        registry.requests().iter().filter(is_ours).filter(|line| line.contains(method)).count()
    };
    let cost_of_pull = |name: &str, digest: &str| {
        let before = (count("\"HEAD "), count("\"GET "));
        assert_eq!(client.lamina(&["image", "pull", name]).ok(), digest);
        (count("\"HEAD ") - before.0, count("\"GET ") - before.1)
    };
    for word in ["old", "new"] {
        let layout = home.layout(&saying(word));
        let name = registry.push(&layout.name(), "app:1");
        // One HEAD plans the layers, and one names the image.
        assert_eq!(cost_of_pull(&name, &layout.digest), (2, 1));
        assert_eq!(cost_of_pull(&name, &layout.digest), (1, 0));
    }
}

#[test]
fn a_self_signed_certificate_is_trusted_when_it_is_listed() {
    let home = Home::new();
    let [own, other] = ["own", "other"].map(|name| {
        let path = home.scratch(name).display().to_string();
        let words = format!(
            "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=registry -keyout {path}.key \
             -out {path}.pem -addext subjectAltName=IP:127.0.0.1"
        );
        Program::new("openssl", &Vec::from_iter(words.split(' '))).ok();
        (format!("{path}.pem"), format!("{path}.key"))
    });
    assert!(Program::new("openssl", &["x509", "-text", "-in", &own.0]).ok().contains("CA:TRUE"));
    let registry = Registry::with(&[
        ("REGISTRY_HTTP_TLS_CERTIFICATE", &own.0),
        ("REGISTRY_HTTP_TLS_KEY", &own.1),
    ]);
    let layout = home.layout(&saying("signed"));
    let name = registry.push(&layout.name(), "app:1");
    let pull = |name: &str, ca_files: &[&String]| {
        home.lamina(&["image", "pull", name])
            .env("LAMINA_BUILDER_CA_FILES", format!("{ca_files:?}"))
    };

    pull(&name, &[]).fails(1, "UnknownIssuer");
    pull(&name, &[&other.0]).fails(1, "certificate");
    pull(&name.replace("127.0.0.1", "localhost"), &[&own.0]).fails(1, "not valid for name");
    assert_eq!(pull(&name, &[&other.0, &own.0]).ok(), layout.digest);
}

#[test]
fn a_local_name_has_an_image_for_each_platform_until_it_is_replaced() {
    let home = Home::new();
    let import = |name, architecture| {
        let layout = home.layout(&saying(architecture).architecture(architecture));
        let platform = format!("linux/{architecture}");
        home.lamina(&["image", "pull", "--name", name, "--platform", &platform, &layout.name()])
            .ok()
    };
    let platforms = |name| home.lamina(&["image", "ls", "--format", "{{.platform}}", name]).ok();
    let arm64 = import("localhost/app", "arm64");
    // No registry is asked for it.
    home.run(&[], "localhost/app", "true").fails(125, "for linux/amd64, only for linux/arm64");
    import("localhost/app", "amd64");
    home.lamina(&["image", "tag", "localhost/app", "localhost/other"]).ok();
    assert_eq!(platforms("localhost/other"), "linux/amd64\nlinux/arm64");
    home.lamina(&["image", "tag", "localhost/other", "localhost/other"]).ok();
    assert_eq!(platforms("localhost/other"), "linux/amd64\nlinux/arm64");

    // An image from before the commit must not live on for the other platform.
    home.create(&[], "localhost/other").command("commit", &["localhost/other"]).ok();
    assert_eq!(platforms("localhost/other"), "linux/amd64");
    home.lamina(&["image", "rm", &arm64]).ok();
    assert_eq!(platforms("localhost/app"), "linux/amd64");
    import("localhost/app", "arm64");
    home.lamina(&["image", "rm", "localhost/app"]).ok();
    assert_eq!(platforms("localhost/app"), "");
}

//! The reference image from a real registry: embedded, and with each service a process of its own.

use std::fs;

use lamina_host::Machine;
use rustix::process::Signal;

use crate::support::{Home, Registry, S3, Vmm, free_port, on_both_vmms, reference_layout};

const USE_THE_TOOLS: &str = r#"set -e
    cd /tmp
    python3 -c 'import json, ssl; print(json.dumps([6 * 7]))'
    echo 'int puts(const char *); int main(void) { puts("compiled"); }' > main.c
    gcc main.c && ./a.out
    git init -q && git add main.c && git -c user.name=a -c user.email=a@localhost commit -qm committed
    git log --format=%s"#;
const TOOLS_WORK: &str = "[42]\ncompiled\ncommitted";

fn push_reference(registry: &Registry) -> String {
    registry.push(&format!("oci:{}:latest", reference_layout().display()), "reference")
}

#[test]
fn the_reference_image_runs_embedded() {
    let (home, registry) = (Home::new(), Registry::start());
    assert_eq!(home.run(&[], &push_reference(&registry), USE_THE_TOOLS).ok(), TOOLS_WORK);
    home.assert_nothing_left();
}

#[test]
fn the_reference_image_runs_on_separate_services_and_s3() {
    let (s3, registry) = (S3::start(), Registry::start());
    let home = S3::use_at(&s3.address, Home::new());
    let server = format!("http://127.0.0.1:{}", free_port());
    let host = home
        .host(&["builder"])
        .env("LAMINA_HOST_LISTEN", &server)
        .env("LAMINA_HOST_INSECURE", "true");
    let services = [home.builder("builder").serve(), host.serve()];

    let client = home.client().env("LAMINA_SERVER", &server);
    assert_eq!(client.run(&[], &push_reference(&registry), USE_THE_TOOLS).ok(), TOOLS_WORK);
    assert!(!client.path().exists() && !home.path().join("store").exists());

    drop(s3);
    client.run(&[], &client.busybox(), "true").fails(125, "STORE_UNAVAILABLE");
    for service in services {
        service.signal(Signal::TERM);
        service.wait().expect(0, "draining");
    }
    home.assert_nothing_left();
}

on_both_vmms!(a_host_drains_and_outlives_its_builder);
fn a_host_drains_and_outlives_its_builder(vmm: Vmm) {
    let home = Home::on(vmm);
    let mut host = home.host(&["builder"]).env("LAMINA_HOST_DRAIN_TIMEOUT", "10m").serve();
    let client = home.client();
    let image = client.busybox();

    client.run(&[], &image, "true").fails(125, "BUILDER_UNAVAILABLE").expect(125, "builder.sock");
    let builder = home.builder("builder").serve();
    let digest = client.lamina(&["image", "pull", &image]).ok();
    drop(builder);

    let mut run = client.run(&[], &digest, "echo ready; sleep 3; echo finished").spawn();
    run.wait_for("ready");
    host.signal(Signal::TERM);
    host.wait_for("draining");
    assert_eq!(run.wait().expect(0, "").stdout, "ready\nfinished\n");
    host.wait().expect(0, "");
    home.assert_nothing_left();
}

#[test]
fn a_service_allows_only_what_its_settings_do() {
    let home = Home::new();
    let host = home.host(&["builder"]).env("LAMINA_HOST_ALLOW_EMULATION", "false");
    let (_services, client) = ([home.builder("builder").serve(), host.serve()], home.client());
    let (image, volume) = (client.busybox(), format!("{}:/home", home.path().display()));
    client.run(&["-v", &volume], &image, "true").fails(125, "NOT_ALLOWED");
    client.run(&["-p", "80"], &image, "true").fails(125, "NOT_ALLOWED");
    match Machine::probe().kvm {
        Ok(()) => client.run(&[], &image, "true").output().expect(0, ""),
        Err(_) => client.run(&[], &image, "true").fails(125, "emulation"),
    };
}

#[test]
fn a_mistake_in_the_settings_is_named_with_its_line() {
    let home = Home::new();
    let with_line = |line: &str| {
        let (host, file) = (home.host(&[]), home.scratch("host.toml"));
        let text = format!("\u{feff}{}{line}\n", fs::read_to_string(&file).unwrap());
        fs::write(file, text.replace('\n', "\r\n")).unwrap();
        host
    };
    let mistakes = [
        "allow_emulatoin = true",
        "drain_timeout = 'soon'",
        "cache.max_size = 'lots'",
        "insecure = 1",
    ];
    for mistake in mistakes {
        with_line(mistake).fails(1, "host.toml: TOML parse error at line 6").expect(1, mistake);
    }
    home.host(&[]).env("LAMINA_HOST_CACHE__MAX_SIZ", "1GiB").fails(1, "max_siz");
    with_line("cache = { max_size = '1.5 GB', min_free = 4096, outage_timeout = '1m 30s' }")
        .serve();
}

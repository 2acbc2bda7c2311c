//! The reference image from a real registry: embedded, and with each service a process of its own.

use std::fs;

use lamina_host::Machine;
use rustix::process::Signal;

use crate::support::{
    Home, Program, Registry, Running, S3, Vmm, free_port, on_both_vmms, reference_layout,
};

const BUILDER: &str = env!("CARGO_BIN_EXE_lamina-builder");
const HOST: &str = env!("CARGO_BIN_EXE_lamina-host");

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

fn service(home: &Home, program: &str, settings: &str) -> Program {
    let file = home.scratch(if program == HOST { "host.toml" } else { "builder.toml" });
    fs::write(&file, settings).unwrap();
    home.program(program, &["--config", file.to_str().unwrap()]).env("LAMINA_LOG", "info")
}

fn start(service: Program) -> Running {
    let mut process = service.spawn();
    process.wait_for("listening on");
    process
}

fn socket(home: &Home, name: &str) -> String {
    format!("unix:{}", home.scratch(name).display())
}

fn builder(home: &Home, store: &str) -> Program {
    service(
        home,
        BUILDER,
        &format!("listen = '{}'\nstore = '{store}'", socket(home, "builder.sock")),
    )
}

fn host(home: &Home, store: &str) -> Program {
    let [listen, builder] = ["host.sock", "builder.sock"].map(|name| socket(home, name));
    let folder = home.path().display();
    service(
        home,
        HOST,
        &format!(
            "listen = '{listen}'\nbuilder = '{builder}'\nhome = '{folder}'\nstore = '{store}'"
        ),
    )
}

/// A CLI with no store and no kernel, so that all it does goes through `server`.
fn client_of(server: &str) -> Home {
    Home::new().env("LAMINA_SERVER", server).env("LAMINA_KERNEL", "")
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
    let host = host(&home, S3::STORE)
        .env("LAMINA_HOST_LISTEN", &server)
        .env("LAMINA_HOST_INSECURE", "true");
    let services =
        [builder(&home, S3::STORE), host.env("LAMINA_HOST_ALLOW_EMULATION", "true")].map(start);

    let client = client_of(&server);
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
    let store = home.scratch("store").display().to_string();
    let mut host = start(
        host(&home, &store)
            .env("LAMINA_HOST_ALLOW_EMULATION", "true")
            .env("LAMINA_HOST_DRAIN_TIMEOUT", "10m"),
    );
    let client = client_of(&socket(&home, "host.sock"));
    let image = client.busybox();

    client.run(&[], &image, "true").fails(125, "BUILDER_UNAVAILABLE").expect(125, "builder.sock");
    let builder = start(builder(&home, &store));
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
    let store = home.scratch("store").display().to_string();
    let tcp = "http://127.0.0.1:0";
    builder(&home, &store).env("LAMINA_BUILDER_LISTEN", tcp).fails(1, "insecure = true");
    host(&home, &store).env("LAMINA_HOST_LISTEN", tcp).fails(1, "insecure = true");
    host(&home, &store).env("LAMINA_HOST_ALLOW_EMULATOIN", "true").fails(1, "allow_emulatoin");

    let _services = [builder(&home, &store), host(&home, &store)].map(start);
    let client = client_of(&socket(&home, "host.sock"));
    let (image, volume) = (client.busybox(), format!("{store}:/store"));
    client.run(&["-v", &volume], &image, "true").fails(125, "NOT_ALLOWED");
    client.run(&["-p", "80"], &image, "true").fails(125, "NOT_ALLOWED");
    match Machine::probe().kvm {
        Ok(()) => client.run(&[], &image, "true").output().expect(0, ""),
        Err(_) => client.run(&[], &image, "true").fails(125, "emulation"),
    };
}

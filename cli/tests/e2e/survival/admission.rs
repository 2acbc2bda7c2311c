//! A host that is asked for more than it has.

use std::thread;

use lamina_proto::{
    Reason,
    v1::{CreateSandboxRequest, SandboxSpec},
};
use tonic_types::StatusExt;

use crate::support::{Gate, Home, Registry, Server, eventually};

#[test]
fn racing_processes_take_no_more_than_the_capacity() {
    let home = Home::new().env("LAMINA_HOST_CAPACITY__MEMORY", "300MiB");
    let image = home.lamina(&["image", "pull", &home.busybox()]).ok();
    let create = || home.lamina(&["sandbox", "create", "-m", "128m", &image]).output();
    let outcomes =
        thread::scope(|scope| [(); 5].map(|()| scope.spawn(create)).map(|it| it.join().unwrap()));
    let (admitted, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(|it| it.status == 0);
    assert_eq!(admitted.len(), 2);
    refused.into_iter().for_each(|outcome| drop(outcome.expect(1, "OVERLOADED")));

    home.lamina(&["sandbox", "stop", admitted[0].stdout.trim()]).ok();
    create().expect(0, "");
    home.run(&["-m", "1g"], &image, "true").fails(125, "can never fit");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_past_the_limit_is_told_when_to_retry() {
    let (home, registry) = (Home::new().env("LAMINA_HOST_MAX_STARTS", "1"), Registry::start());
    let (server, gate) = (Server::start(&home), Gate::to(&registry.address));
    let image = registry.push(&home.busybox(), "app").replace(&registry.address, &gate.address);
    gate.stall_after(0);
    let stalled = home.run(&[], &image, "true").spawn();
    eventually("the pull has begun", || gate.is_used_by(server.process.pid()));

    let spec = Some(SandboxSpec { image: image.clone(), ..SandboxSpec::default() });
    let request = CreateSandboxRequest { spec, ..CreateSandboxRequest::default() };
    let refusal = server.sandboxes().create_sandbox(request).await.unwrap_err();
    assert_eq!(Reason::of(&refusal), Some(Reason::Overloaded));
    assert!(refusal.get_details_retry_info().unwrap().retry_delay.is_some());

    // Its caller's death reaches the builder's request, and frees its place.
    drop(stalled);
    eventually("the pull has ended", || !gate.is_used_by(server.process.pid()));
    gate.stall_after(u64::MAX);
    home.run(&[], &image, "true").ok();
}

#[test]
fn boots_take_turns() {
    let home = Home::new().env("LAMINA_HOST_CONCURRENT_BOOTS", "1");
    let original = home.create(&["--upper", "disk"], &home.busybox());
    let mut clone = original.command("clone", &["-n", "3"]).spawn();
    clone.wait_until("the clones are up", |clone| {
        // Counted first, so that a boot that ends between the two looks cannot count as under way.
        let vms = home.processes().iter().filter(|(_, line)| line.contains("qemu-system")).count();
        let running = home.lamina(&["sandbox", "ls", "-q", "--state", "running"]).ok();
        assert!(vms <= running.lines().count() + 1, "{vms} VMs for {running}");
        clone.stdout().lines().count() == 3
    });
}

//! Which host gets a sandbox, and which builder a layer.

use super::*;
use crate::support::{Registry, noise};

#[test]
fn a_sandbox_goes_where_its_image_is_and_moves_on_when_refused() {
    let cluster = Cluster::start(&[("LAMINA_HOST_QUOTA__SANDBOXES", "1")]);
    cluster.import("app", &[]);
    // Whichever host the name favours, the bytes decide.
    for (index, name) in ["0", "1"].into_iter().enumerate() {
        cluster.lamina(&["cache", "prune"]).ok();
        cluster.lamina(&["image", "pull", "--pull", "never", "--host", name, "app"]).ok();
        let sandbox = cluster.clients[0].create(&[], "app");
        assert_eq!(cluster.host_of(&sandbox), index);
        if index == 0 {
            sandbox.command("rm", &["-f"]).ok();
        }
    }
    assert_eq!(cluster.host_of(&cluster.clients[0].create(&[], "app")), 0);
    cluster.clients[0].run(&[], "app", "true").fails(125, "QUOTA_EXCEEDED");
    cluster
        .lamina(&["image", "pull", "--pull", "never", "--host", "2", "app"])
        .fails(1, "HOST_NOT_FOUND");
}

#[test]
fn a_gateways_quota_counts_every_host_and_lets_a_retry_through() {
    let cluster = Cluster::start(&[("LAMINA_GATEWAY_QUOTA__VCPUS", "2")]);
    cluster.import("app", &[]);
    let first = cluster.create_on(0, &["--request-id", "first"], "app");
    cluster.create_on(1, &[], "app");
    // A list of hosts renews their reports.
    cluster.host_list();
    cluster.lamina(&["sandbox", "create", "app"]).fails(1, "`vcpus` is limited to 2, 2 is taken");
    assert_eq!(cluster.clients[0].create(&["--request-id", "first"], "app").id, first.id);

    first.command("stop", &[]).ok();
    cluster.host_list();
    cluster.create_on(1, &[], "app");
    cluster.host_list();
    first.command("start", &[]).fails(1, "QUOTA_EXCEEDED");
}

#[test]
fn images_that_share_layers_convert_each_once_across_builders() {
    let (cluster, registry) = (Cluster::start(&[]), Registry::start());
    let shared = (0..4).map(|seed| Layer::new().file("data", noise(seed, 1 << 20)));
    let base = shared.fold(Image::default(), Image::layer);
    let names = Vec::from_iter((0..6).map(|number| {
        let layout = cluster.base.layout(&base.clone().layer(Layer::new().file("own", [number])));
        registry.push(&layout.name(), &format!("app-{number}"))
    }));
    let pull = |(name, client): (&String, &Home)| client.lamina(&["image", "pull", name]).spawn();
    for pull in Vec::from_iter(names.iter().zip(cluster.clients.iter().cycle()).map(pull)) {
        pull.wait().expect(0, "");
    }
    let conversions =
        cluster.builders.iter().map(|it| it.stderr().matches("converted a layer").count());
    assert_eq!(conversions.sum::<usize>(), 4 + 6);

    // Each layer has a builder of its own, so some of these must fail over.
    let Cluster { builders: [_, dead], clients: [client, _], base, .. } = &cluster;
    dead.signal(rustix::process::Signal::KILL);
    let layers = (10..22).map(|number| Layer::new().file("own", [number]));
    let layout = base.layout(&layers.fold(Image::default(), Image::layer));
    client.lamina(&["image", "pull", &registry.push(&layout.name(), "late")]).ok();
}

use lamina_proto::Reason;

use super::*;

fn completed(config: &Config, edit: impl FnOnce(&mut SandboxSpec)) -> Result<SandboxSpec> {
    let mut spec = SandboxSpec { image: "alpine".into(), ..SandboxSpec::default() };
    edit(&mut spec);
    complete(spec, config)
}

fn tmpfs(path: &str) -> Mount {
    Mount { path: path.into(), source: Some(mount::Source::Tmpfs(mount::Tmpfs::default())) }
}

fn network(mode: Mode) -> Network {
    Network { mode: mode.into(), ..Network::default() }
}

#[test]
fn a_service_can_make_a_disk_the_default_upper() {
    let config: Config =
        serde_json::from_str(r#"{"defaults": {"upper": "disk", "disk_size": "2 GiB"}}"#).unwrap();
    let spec = completed(&config, |_| {}).unwrap();
    assert_eq!(upper(&spec), Some(&upper::Kind::Disk(upper::Disk { size_bytes: 2 << 30 })));
    assert_eq!((spec.vcpus, spec.memory_bytes, spec.rootfs()), (1, 512 << 20, Rootfs::Merged));
}

#[test]
fn mounts_come_out_plain_with_parents_first() {
    let spec =
        completed(&Config::default(), |spec| spec.mounts = vec![tmpfs("/a//b/./"), tmpfs("/a/")])
            .unwrap();
    assert_eq!(spec.mounts, [tmpfs("/a"), tmpfs("/a/b")]);
}

#[test]
fn each_mistake_is_named() {
    type Edit = fn(&mut SandboxSpec);
    let mistakes: [(Edit, &str); 12] = [
        (|spec| spec.image.clear(), "no image"),
        (|spec| spec.name = "a b".into(), "the name \"a b\""),
        (|spec| spec.hostname = "-x".into(), "the host name"),
        (|spec| spec.vcpus = 65, "from 1 to 64"),
        (|spec| spec.memory_bytes = 512, "not 512 B"),
        (|spec| spec.rootfs = 9, "does not know"),
        (|spec| spec.env = [("A=B".into(), String::new())].into(), "\"A=B\""),
        (
            |spec| spec.lifetime = Some(prost_types::Duration { seconds: -1, nanos: 0 }),
            "lifetime must be positive",
        ),
        (|spec| spec.mounts = vec![tmpfs("/a/..")], "mount point"),
        (|spec| spec.mounts = vec![tmpfs("/a"), tmpfs("/a/")], "two mounts"),
        (
            |spec| {
                spec.network =
                    Some(Network { allow: vec!["a.test".into()], ..network(Mode::Public) })
            },
            "allow list",
        ),
        (
            |spec| {
                spec.network =
                    Some(Network { bandwidth_bytes_per_second: 1, ..network(Mode::User) })
            },
            "bandwidth",
        ),
    ];
    for (edit, words) in mistakes {
        let error = completed(&Config::default(), edit).unwrap_err();
        assert!(
            error.reason() == Reason::InvalidRequest && error.to_string().contains(words),
            "{words}: {error}"
        );
    }
}

#[test]
fn what_exposes_the_host_is_refused_by_default() {
    let port = PublishedPort { guest_port: 80, ..PublishedPort::default() };
    let config = Config::default();
    assert_eq!(
        completed(&config, |spec| spec.ports = vec![port]).unwrap_err().reason(),
        Reason::NotAllowed
    );
    let error = completed(&config, |spec| spec.network = Some(network(Mode::User))).unwrap_err();
    assert_eq!(error.reason(), Reason::NotAllowed);
}

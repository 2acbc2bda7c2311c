use lamina_proto::{
    Reason,
    v1::{SandboxSpec, Upper},
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;
use crate::state::SandboxId;

const MIB: u64 = 1 << 20;

fn config() -> Config {
    let settings = json!({
        "capacity": { "vcpus": 8, "memory": "1GiB", "disk": "100MiB" },
        "quota": { "sandboxes": 3, "vcpus": 6 },
        "tenants": { "small": { "vcpus": 2 } },
    });
    serde_json::from_value(settings).unwrap()
}

fn sandbox(tenant: &str, vcpus: u32, memory_mib: u64, disk_mib: u64) -> Record {
    let disk = upper::Kind::Disk(upper::Disk { size_bytes: disk_mib * MIB });
    let upper = Some(Upper { kind: Some(disk) });
    let spec = SandboxSpec { vcpus, memory_bytes: memory_mib * MIB, upper, ..Default::default() };
    Record::new(
        SandboxId::random(lamina_blobstore::HostId([0; _])).unwrap(),
        tenant.parse().unwrap(),
        spec,
    )
}

fn stopped(mut record: Record) -> Record {
    record.stop(Default::default());
    record
}

fn refusal(new: &Record, all: &[Record]) -> Option<Reason> {
    admit(new, all, &config()).err().map(|error| error.reason())
}

#[test]
fn memory_includes_the_guests_cost_of_its_pack() {
    let large = Record { pack_bytes: 2048 * MIB, ..sandbox("a", 1, 512, 0) };
    assert_eq!(refusal(&sandbox("b", 1, 480, 0), std::slice::from_ref(&large)), None);
    assert_eq!(refusal(&sandbox("b", 1, 482, 0), &[large]), Some(Reason::Overloaded));
}

#[test]
fn a_stopped_sandbox_keeps_its_disk_and_its_place_alone() {
    let all = [stopped(sandbox("a", 6, 1024, 60))];
    assert_eq!(refusal(&sandbox("a", 6, 1024, 40), &all), None);
    assert_eq!(refusal(&sandbox("a", 1, 2, 41), &all), Some(Reason::Overloaded));

    let all = [(); 3].map(|()| stopped(sandbox("small", 1, 2, 0)));
    assert_eq!(refusal(&sandbox("small", 1, 2, 0), &all), Some(Reason::QuotaExceeded));
    let again = Record::new(all[0].id.clone(), all[0].tenant.clone(), all[0].spec.clone());
    assert_eq!(refusal(&again, &all), None);
}

#[test]
fn what_can_never_fit_is_not_told_to_retry() {
    assert_eq!(refusal(&sandbox("a", 1, 1026, 0), &[]), Some(Reason::HostUnsupported));
    assert_eq!(refusal(&sandbox("small", 3, 2, 0), &[]), Some(Reason::QuotaExceeded));
}

#[test]
fn one_tenant_cannot_take_every_start() {
    let config =
        serde_json::from_value(json!({ "max_starts": 3, "max_tenant_starts": 2 })).unwrap();
    let boots = Boots::new(&config);
    let ticket = |tenant: &str| boots.ticket(&tenant.parse().unwrap()).ok();
    let mut held = ["a", "a", "a", "b", "c"].map(ticket);
    assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, false]);
    held[0] = None;
    assert!(ticket("c").is_some());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_sandbox_is_admitted_exactly_when_every_limit_would_hold(
        steps in prop::collection::vec((0..3_usize, 1..4_u32, 1..200_u64, 0..40_u64, any::<bool>()), 0..30),
    ) {
        let mut all: Vec<Record> = Vec::new();
        for (tenant, vcpus, memory, disk, delete_oldest) in steps {
            let new = sandbox(["a", "b", "small"][tenant], vcpus, memory * 2, disk);
            let admitted = refusal(&new, &all).is_none();
            all.push(new.clone());
            let sum = |of: &dyn Fn(&Record) -> u64| all.iter().map(of).sum::<u64>();
            let own = |it: &Record| u64::from(it.tenant == new.tenant);
            let fits = sum(&|it| it.spec.vcpus.into()) <= 8
                && sum(&|it| it.spec.memory_bytes) <= 1024 * MIB
                && sum(&|it| taken_by(it).disk_bytes) <= 100 * MIB
                && sum(&own) <= 3
                && sum(&|it| own(it) * u64::from(it.spec.vcpus)) <= [6, 6, 2][tenant];
            prop_assert_eq!(admitted, fits);
            if !admitted {
                all.pop();
            }
            if delete_oldest && !all.is_empty() {
                all.remove(0);
            }
        }
    }
}

use super::*;

fn idle(count: u64) -> Vec<Host> {
    (0..count).map(|id| Host { id, load: 0., starts: 0, concurrent_boots: 4 }).collect()
}

fn shortlist(hosts: &[Host]) -> Vec<u64> {
    let indexes = Placement::new("python", hosts).shortlist(hosts);
    indexes.into_iter().map(|index| hosts[index].id).collect()
}

#[test]
fn a_host_that_leaves_or_is_crowded_moves_no_other() {
    let (all, order) = (idle(50), shortlist(&idle(50)));
    let first = usize::try_from(order[0]).unwrap();
    let (mut without, mut loaded, mut booting) = (all.clone(), all.clone(), all);
    without.swap_remove(first);
    loaded[first].load = 0.5;
    booting[first].starts = 4;
    for hosts in [without, loaded, booting] {
        assert_eq!(shortlist(&hosts)[..SHORTLIST - 1], order[1..]);
    }
}

#[test]
fn held_bytes_decide_only_among_hosts_with_room() {
    let hosts = idle(2);
    let placement = Placement::new("python", &hosts);
    for [holder, other] in [[hosts[0], hosts[1]], [hosts[1], hosts[0]]] {
        assert!(placement.cost(&holder, 0) < placement.cost(&other, 1));
        let (crowded, full) = (Host { load: 0.5, ..holder }, Host { load: 1., ..other });
        assert!(placement.cost(&other, u64::MAX) < placement.cost(&crowded, 0));
        assert!(placement.cost(&Host { starts: 99, ..crowded }, 1) < placement.cost(&full, 0));
    }
}

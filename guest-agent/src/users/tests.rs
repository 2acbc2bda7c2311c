use super::*;

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\n#old:x:9:9::/:\nbroken\napp:x:1200:1300::/srv/app:/bin/sh\r\n7:x:8:8\n";
const GROUP: &str = "root:x:0:\napp:x:1300:app\nextra:x:77:other,app\napps:x:78:apps\n";

fn ids(spec: &str) -> (u32, Vec<u32>, String) {
    let identity = resolve(spec, PASSWD, GROUP).unwrap();
    assert_eq!(identity.groups[0], identity.owner.gid);
    (identity.owner.uid, identity.groups, identity.home)
}

#[test]
fn a_listed_user_gets_its_groups_and_home() {
    assert_eq!(ids(""), (0, vec![0], "/root".into()));
    assert_eq!(ids("app"), (1200, vec![1300, 77], "/srv/app".into()));
    assert_eq!(ids("1200"), ids("app"));
}

#[test]
fn a_named_group_replaces_all_others() {
    assert_eq!(ids("app:extra"), (1200, vec![77], "/srv/app".into()));
    assert_eq!(ids("app:5"), (1200, vec![5], "/srv/app".into()));
    assert_eq!(ids(":extra"), (0, vec![77], "/root".into()));
}

#[test]
fn numbers_need_no_entry() {
    assert_eq!(ids("7"), (7, vec![0], "/".into()));
    assert_eq!(resolve("1000:1001", "", "").unwrap().owner, Owner { uid: 1000, gid: 1001 });
    assert_eq!(resolve("root:root", "", "").unwrap().owner, Owner::ROOT);
}

#[test]
fn unknown_names_and_impossible_numbers_are_refused() {
    for spec in [
        "nobody",
        "broken",
        "#old",
        "app:nogroup",
        "-1",
        "4294967295",
        "0:4294967295",
        "4294967296",
    ] {
        assert_eq!(
            resolve(spec, PASSWD, GROUP).unwrap_err().reason(),
            Reason::UserNotFound,
            "{spec}"
        );
    }
}

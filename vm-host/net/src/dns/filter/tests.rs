use hickory_proto::rr::{Name, rdata::CNAME};

use super::*;
use crate::Config;

fn filter(list: &[&str]) -> Filter {
    let list: Vec<_> = list.iter().map(ToString::to_string).collect();
    let policy = if list.is_empty() { Policy::public() } else { Policy::allow(&list).unwrap() };
    Filter { policy, closed: Config::default().closed(), ipv6: false }
}

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

fn query(text: &str, kind: RecordType) -> Query {
    Query::query(name(text), kind)
}

fn address(owner: &str, address: &str) -> Record {
    Record::from_rdata(name(owner), 3600, address.parse::<IpAddr>().unwrap().into())
}

fn alias(owner: &str, target: &str) -> Record {
    Record::from_rdata(name(owner), 3600, RData::CNAME(CNAME(name(target))))
}

#[test]
fn an_allow_list_lets_out_only_address_lookups_of_its_names() {
    let filter = filter(&["a.test"]);
    assert_eq!(filter.decide(&query("b.test.", RecordType::A)), Decision::Refuse);
    assert_eq!(filter.decide(&query("secret.a.test.", RecordType::A)), Decision::Refuse);
    for kind in [RecordType::TXT, RecordType::NULL, RecordType::Unknown(4242), RecordType::AAAA] {
        assert_eq!(filter.decide(&query("a.test.", kind)), Decision::Nothing);
    }
    let chaos = query("a.test.", RecordType::A).set_query_class(DNSClass::CH).clone();
    assert_eq!(filter.decide(&chaos), Decision::Refuse);
}

#[test]
fn the_case_of_a_name_carries_nothing_out() {
    let decision = filter(&["a.test"]).decide(&query("A.tEsT.", RecordType::A));
    assert!(matches!(decision, Decision::Ask(query) if query.name.to_ascii() == "a.test."));
}

#[test]
fn the_public_policy_hides_private_names() {
    let filter = filter(&[]);
    let decide = |name, kind| filter.decide(&query(name, kind));
    assert!(matches!(decide("a.test.", RecordType::TXT), Decision::Ask(_)));
    assert!(matches!(decide("1.113.0.203.in-addr.arpa.", RecordType::PTR), Decision::Ask(_)));
    assert_eq!(decide("1.0.0.10.in-addr.arpa.", RecordType::PTR), Decision::Refuse);
    assert_eq!(decide("test.", RecordType::AXFR), Decision::Nothing);
    let answers = [address("a.test.", "10.0.0.1")];
    assert_eq!(filter.sift(&query("a.test.", RecordType::A), &answers), None);
}

#[test]
fn only_the_end_of_the_alias_chain_counts() {
    let answers = [
        address("unrelated.test.", "203.0.113.9"),
        alias("cdn.test.", "edge.test."),
        alias("a.test.", "cdn.test."),
        address("edge.test.", "203.0.113.1"),
        address("edge.test.", "192.168.0.1"),
    ];
    let kept = filter(&["a.test"]).sift(&query("a.test.", RecordType::A), &answers).unwrap();
    assert_eq!(kept, [address("a.test.", "203.0.113.1")]);
    assert_eq!(kept[0].ttl, MAX_TTL);
}

#[test]
fn a_loop_of_aliases_ends() {
    let answers = [alias("a.test.", "b.test."), alias("b.test.", "a.test.")];
    let kept = filter(&["a.test"]).sift(&query("a.test.", RecordType::A), &answers);
    assert_eq!(kept, Some(Vec::new()));
}

#[test]
fn a_private_address_is_told_only_when_listed_by_number() {
    let (query, answers) = (query("a.test.", RecordType::A), [address("a.test.", "10.0.0.1")]);
    assert_eq!(filter(&["a.test", "0.0.0.0/0"]).sift(&query, &answers), None);
    assert_eq!(filter(&["a.test", "10.0.0.0/24"]).sift(&query, &answers).unwrap(), answers);
}

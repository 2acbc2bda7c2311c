//! Decides which questions leave the host, and which parts of an answer reach the guest.

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use hickory_proto::{
    op::Query,
    rr::{DNSClass, RData, Record, RecordType},
};
use ipnet::IpNet;
use lamina_service::ranges;

use crate::Policy;

/// The guest must ask again well before the firewall closes an address.
const MAX_TTL: u32 = 60;
const MAX_RECORDS: usize = 32;
const MAX_ALIASES: usize = 16;

pub struct Filter {
    pub policy: Policy,
    pub closed: Vec<IpNet>,
    /// Whether the guest has an IPv6 address.
    pub ipv6: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Ask this, and nothing else that the guest wrote.
    Ask(Query),
    /// Say that the name has no such records.
    Nothing,
    Refuse,
}

impl Filter {
    pub fn decide(&self, query: &Query) -> Decision {
        let permitted = if self.policy.is_public() {
            // Reverse lookups would map the host's own network.
            query.name.parse_arpa_name().map_or(true, |range| self.is_public(range))
        } else {
            !self.policy.ports_of(&query.name).is_empty()
        };
        if !permitted || query.query_class != DNSClass::IN {
            return Decision::Refuse;
        }
        let wanted = match query.query_type {
            RecordType::A => true,
            RecordType::AAAA => self.ipv6,
            RecordType::ANY | RecordType::AXFR | RecordType::IXFR => false,
            _ => self.policy.is_public(),
        };
        if !wanted {
            return Decision::Nothing;
        }
        Decision::Ask(Query::query(query.name.to_lowercase(), query.query_type))
    }

    /// The records that answer `query`, under its own name, or `None` if the policy bars them all.
    pub fn sift(&self, query: &Query, answers: &[Record]) -> Option<Vec<Record>> {
        let found: Vec<_> = follow_aliases(query, answers).collect();
        let kept: Vec<_> = (found.iter())
            .filter(|record| record.data.ip_addr().is_none_or(|address| self.reveals(address)))
            .take(MAX_RECORDS)
            .map(|record| {
                Record::from_rdata(query.name.clone(), record.ttl.min(MAX_TTL), record.data.clone())
            })
            .collect();
        (found.is_empty() || !kept.is_empty()).then_some(kept)
    }

    /// Whether a domain's entry may open these addresses.
    pub fn is_public(&self, range: impl Into<IpNet>) -> bool {
        let range = range.into();
        !ranges::within(&self.closed, range) && !ranges::within(&ranges::PRIVATE, range)
    }

    /// A private address is of use only if the allow list opens it by number.
    fn reveals(&self, address: IpAddr) -> bool {
        let opens = |&(range, _): &(IpNet, _)| {
            range.contains(&address) && ranges::within(&ranges::PRIVATE, range)
        };
        self.is_public(address)
            || !ranges::within(&self.closed, address) && self.policy.ranges().iter().any(opens)
    }
}

/// The records of the wanted type at the end of the chain of aliases. Any others were not asked for.
fn follow_aliases<'a>(query: &'a Query, answers: &'a [Record]) -> impl Iterator<Item = &'a Record> {
    let target_of = |name| {
        answers.iter().find_map(|record| match &record.data {
            RData::CNAME(target) if &record.name == name => Some(&target.0),
            _ => None,
        })
    };
    let hops = if query.query_type == RecordType::CNAME { 0 } else { MAX_ALIASES };
    let chain = std::iter::successors(Some(&query.name), |&name| target_of(name));
    let owner = chain.take(hops + 1).last();
    (answers.iter()).filter(move |record| {
        Some(&record.name) == owner && record.record_type() == query.query_type
    })
}

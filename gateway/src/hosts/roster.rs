//! Which hosts there are, and when each was last heard. It does no I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use lamina_blobstore::HostId;
use lamina_proto::{Reason, inner::v1::Report};
use lamina_service::Member;
use tokio::time::Instant;

use super::host::{Contact, Host};
use crate::error::of_host;

/// Callers can make up the IDs of hosts.
const MAX_CLOCKS: usize = 65_536;

#[derive(Default)]
pub(super) struct Roster {
    by_address: BTreeMap<String, Arc<Host>>,
    last_heard: HashMap<HostId, Instant>,
    /// For hosts that have never been heard.
    first_wanted: HashMap<HostId, Instant>,
}

impl Roster {
    /// A host comes once for each of its addresses.
    pub fn hosts(&self) -> impl Iterator<Item = &Arc<Host>> {
        self.by_address.values()
    }

    /// Takes `members` to be the hosts from now on.
    ///
    /// Schedulers drop a dead host from discovery at once. One that had sandboxes stays until it is
    /// lost, so that no list passes for whole without them.
    pub fn list(&mut self, members: Vec<Arc<Member>>, lost_after: Duration) {
        let mut before = std::mem::take(&mut self.by_address);
        for member in members {
            let host = match before.remove(&member.address) {
                Some(host) if host.is_listed() => host,
                Some(back) => {
                    Arc::new(Host { member, contact: Contact::Unasked, ..(*back).clone() })
                }
                None => Arc::new(Host::new(member)),
            };
            self.by_address.insert(host.member.address.clone(), host);
        }
        let listed: HashSet<_> = self.hosts().filter_map(|host| host.id).collect();
        for (address, host) in before {
            let is_missed = |id| !listed.contains(&id) && self.silence_of(id) < lost_after;
            if host.has_sandboxes() && host.id.is_some_and(is_missed) {
                let host = Host { contact: Contact::Delisted, ..Arc::unwrap_or_clone(host) };
                self.by_address.insert(address, Arc::new(host));
            }
        }
    }

    /// Takes in what `host` has answered, and gives the host as it is then.
    pub fn note(&mut self, host: &Host, answer: tonic::Result<Report>) -> Arc<Host> {
        let address = &host.member.address;
        let before = self.by_address.get(address).map_or(host, |newest| newest).clone();
        if !before.is_listed() {
            return Arc::new(before);
        }
        let is_heard = answer.as_ref().err().is_none_or(|refusal| Reason::of(refusal).is_some());
        let host = Arc::new(match answer {
            Ok(report) => {
                let id = report.host.as_ref().and_then(|host| host.id.parse().ok());
                Host { id, report, contact: Contact::Up, ..before }
            }
            Err(status) => {
                let failure = of_host(status).message().to_owned();
                if before.failure() != Some(&failure) {
                    tracing::warn!(address, failure, "a host is down");
                }
                Host { contact: Contact::Down(failure), ..before }
            }
        });
        if let Some(id) = host.id.filter(|_| is_heard) {
            bounded(&mut self.last_heard).insert(id, Instant::now());
        }
        if let Some(listed) = self.by_address.get_mut(address) {
            *listed = host.clone();
        }
        host
    }

    pub fn silence_of(&mut self, id: HostId) -> Duration {
        let wanted = || *bounded(&mut self.first_wanted).entry(id).or_insert_with(Instant::now);
        self.last_heard.get(&id).copied().unwrap_or_else(wanted).elapsed()
    }
}

/// Forgetting a clock only puts off the time at which its host counts as lost.
fn bounded(clocks: &mut HashMap<HostId, Instant>) -> &mut HashMap<HostId, Instant> {
    if clocks.len() >= MAX_CLOCKS {
        clocks.clear();
    }
    clocks
}

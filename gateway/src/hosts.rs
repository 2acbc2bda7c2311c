//! What a gateway knows of its hosts: where each is, and what it last reported.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::{StreamExt, stream};
use lamina_blobstore::HostId;
use lamina_proto::{
    Reason,
    inner::v1::{GetReportRequest, Report, placement_service_client::PlacementServiceClient},
    v1::{self, host::State},
};
use lamina_service::{Connection, Member, Pool, access::Caller};
use tokio::time::{Instant, timeout};
use tonic::Status;

use crate::{
    error::of_host,
    health::{self, promptly},
};

/// How many hosts one call, or one round of checks, asks at once.
pub(crate) const FAN_OUT: usize = 64;

/// Callers can make up the IDs of hosts.
const MAX_CLOCKS: usize = 65_536;

/// How long a caller waits to see whether hosts that were down are back.
const GLANCE: Duration = Duration::from_secs(1);

const UNASKED: &str = "the host has not been asked yet";

/// A host as it was at one moment.
#[derive(Clone)]
pub(crate) struct Host {
    /// Unknown until it has answered once.
    pub id: Option<HostId>,
    pub report: Report,
    creates: Arc<Creates>,
    pub member: Arc<Member>,
    failure: Option<String>,
}

/// Each of this gateway's creates on a host holds a further reference.
#[derive(Default)]
struct Creates(Arc<()>);

impl Host {
    /// Counts among [`Self::creates`] until it is dropped.
    pub fn begin_create(&self) -> Arc<()> {
        self.creates.0.clone()
    }

    pub fn creates(&self) -> u64 {
        Arc::strong_count(&self.creates.0) as u64 - 1
    }

    pub fn is_up(&self) -> bool {
        self.failure.is_none()
    }

    /// Its name, or its address until that is known.
    pub fn name(&self) -> &str {
        self.report.host.as_ref().map_or(&self.member.address, |host| &host.name)
    }

    pub fn connection(&self, caller: &Caller) -> Connection {
        self.member.connection.for_caller(caller)
    }

    pub fn describe(&self) -> v1::Host {
        let mut host = self.report.host.clone().unwrap_or_default();
        host.address.clone_from(&self.member.address);
        if let Some(failure) = &self.failure {
            host.set_state(State::Unreachable);
            host.failure.clone_from(failure);
        }
        host
    }
}

/// Where a host's ID leads.
pub(crate) enum Whereabouts {
    At(Arc<Host>),
    /// It does not answer, or discovery does not list it. This is what to tell the caller.
    Away(Status),
    /// It has been silent for `lost_after`.
    Lost,
}

pub(crate) struct Hosts {
    pub pool: Pool,
    lost_after: Duration,
    known: Mutex<Known>,
    /// When the last look for hosts that are new or down began.
    caught_up: tokio::sync::Mutex<Instant>,
}

#[derive(Default)]
struct Known {
    by_address: BTreeMap<String, Arc<Host>>,
    last_heard: HashMap<HostId, Instant>,
    /// For hosts that have never been heard.
    first_wanted: HashMap<HostId, Instant>,
}

impl Hosts {
    pub fn new(pool: Pool, lost_after: Duration) -> Self {
        Self { pool, lost_after, known: Mutex::default(), caught_up: Instant::now().into() }
    }

    /// Each host once, though it may have several addresses, in order of ID.
    pub fn all(&self) -> Vec<Arc<Host>> {
        let mut hosts: Vec<_> = self.known().by_address.values().cloned().collect();
        hosts.sort_by_key(|host| (host.id, !host.is_up()));
        hosts.dedup_by(|later, first| later.id.is_some() && later.id == first.id);
        hosts
    }

    pub async fn locate(&self, id: HostId) -> Whereabouts {
        let find = || {
            let known = self.known();
            let places = known.by_address.values().filter(|host| host.id == Some(id));
            places.max_by_key(|host| host.is_up()).cloned()
        };
        match find() {
            Some(host) if host.is_up() => return Whereabouts::At(host),
            Some(host) if self.silence_of(id) < self.lost_after => self.check_one(&host).await,
            _ => self.catch_up().await,
        }
        // A gateway that reaches no host at all is more likely at fault itself.
        let is_lost =
            || self.silence_of(id) >= self.lost_after && self.all().iter().any(|host| host.is_up());
        let why = match find() {
            Some(host) if host.is_up() => return Whereabouts::At(host),
            _ if is_lost() => return Whereabouts::Lost,
            host => host.and_then(|host| host.failure.clone()),
        };
        let why = why.unwrap_or_else(|| format!("this gateway has not found the host {id}"));
        Whereabouts::Away(Reason::HostUnavailable.status(why))
    }

    /// The host that an admin means, by its ID, name or address.
    pub async fn named(&self, text: &str) -> tonic::Result<Arc<Host>> {
        if text.is_empty() {
            return Err(Reason::InvalidRequest.status("a gateway has many hosts, so name one"));
        }
        let find = || {
            let (id, mut hosts) = (text.parse().ok(), self.all());
            hosts.retain(|it| {
                (id.is_some() && it.id == id) || [it.name(), &it.member.address].contains(&text)
            });
            hosts
        };
        if find().is_empty() {
            self.catch_up().await;
        }
        match &find()[..] {
            [host] => Ok(host.clone()),
            [] => Err(Reason::HostNotFound.status(format!("there is no host {text:?}"))),
            _ => Err(Reason::InvalidRequest
                .status(format!("several hosts are named {text:?}; use an ID"))),
        }
    }

    /// Renews every report, for a caller who waits.
    pub async fn check_all(&self) {
        self.check(|_| true, GLANCE).await;
    }

    pub async fn check_patiently(&self) {
        self.check(|_| true, Duration::MAX).await;
    }

    /// Looks for hosts that are new or have come back. Callers that wait together share one look.
    pub async fn catch_up(&self) {
        let asked = Instant::now();
        let mut began = self.caught_up.lock().await;
        if *began <= asked {
            let now = Instant::now();
            self.check(|host| !host.is_up(), GLANCE).await;
            *began = now;
        }
    }

    /// Gets a new report, which counts for every later call too.
    pub async fn ask(&self, host: &Host, request: GetReportRequest) -> Arc<Host> {
        let mut client = PlacementServiceClient::new(host.member.check_connection.clone());
        self.note(host, promptly(client.get_report(request)).await)
    }

    async fn check(&self, is_due: impl Fn(&Host) -> bool, wait_for_down: Duration) {
        let mut hosts = self.list(self.pool.members().await);
        hosts.retain(|host| is_due(host));
        let check = |host: Arc<Host>| async move {
            let was_down = host.failure.as_deref().is_some_and(|why| why != UNASKED);
            // One that is still silent stays as it was.
            _ = timeout(
                if was_down { wait_for_down } else { Duration::MAX },
                self.check_one(&host),
            )
            .await;
        };
        stream::iter(hosts).for_each_concurrent(FAN_OUT, check).await;
    }

    async fn check_one(&self, host: &Host) {
        match health::check(&host.member).await {
            Ok(()) => self.ask(host, GetReportRequest::default()).await,
            Err(status) => self.note(host, Err(status)),
        };
    }

    /// Takes `members` to be the hosts from now on.
    fn list(&self, members: Vec<Arc<Member>>) -> Vec<Arc<Host>> {
        let mut known = self.known();
        let mut before = std::mem::take(&mut known.by_address);
        for member in members {
            let (address, failure) = (member.address.clone(), Some(UNASKED.into()));
            let new = || Host {
                id: None,
                report: Report::default(),
                creates: Arc::default(),
                member,
                failure,
            };
            let host = before.remove(&address).unwrap_or_else(|| Arc::new(new()));
            known.by_address.insert(address, host);
        }
        known.by_address.values().cloned().collect()
    }

    fn note(&self, host: &Host, answer: tonic::Result<Report>) -> Arc<Host> {
        let address = &host.member.address;
        let mut known = self.known();
        let before = known.by_address.get(address).map_or(host, |newest| newest).clone();
        let is_heard = answer.as_ref().err().is_none_or(|refusal| Reason::of(refusal).is_some());
        let host = Arc::new(match answer {
            Ok(report) => {
                let id = report.host.as_ref().and_then(|host| host.id.parse().ok());
                Host { id, report, failure: None, ..before }
            }
            Err(status) => {
                let failure = of_host(status).message().to_owned();
                if before.failure.as_ref() != Some(&failure) {
                    tracing::warn!(address, failure, "a host is down");
                }
                Host { failure: Some(failure), ..before }
            }
        });
        if let Some(id) = host.id.filter(|_| is_heard) {
            bounded(&mut known.last_heard).insert(id, Instant::now());
        }
        if let Some(listed) = known.by_address.get_mut(address) {
            *listed = host.clone();
        }
        host
    }

    fn silence_of(&self, id: HostId) -> Duration {
        let Known { last_heard, first_wanted, .. } = &mut *self.known();
        let wanted = || *bounded(first_wanted).entry(id).or_insert_with(Instant::now);
        last_heard.get(&id).copied().unwrap_or_else(wanted).elapsed()
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Forgetting a clock only puts off the time at which its host counts as lost.
fn bounded(clocks: &mut HashMap<HostId, Instant>) -> &mut HashMap<HostId, Instant> {
    if clocks.len() >= MAX_CLOCKS {
        clocks.clear();
    }
    clocks
}

//! Services of one kind, which come and go.

mod source;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

pub use self::source::{InvalidSource, Source};
use crate::{Address, ClientConfig, Connection, Error, client::Dialer};

/// How long what the sources said is taken to hold.
const FRESH: Duration = Duration::from_secs(1);
const SOURCE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a member that has failed is asked last.
const DISTRUST: Duration = Duration::from_secs(10);

/// Looks at its sources only when it is used, so an idle process stays asleep.
pub struct Pool {
    dialer: Dialer,
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each source, and what it last gave.
    sources: Vec<(Source, Vec<Address>)>,
    members: BTreeMap<String, Arc<Member>>,
    read: Option<Instant>,
}

/// One service of a pool.
pub struct Member {
    /// Where it is.
    pub address: String,
    /// The way there.
    pub connection: Connection,
    /// Another, on which a check never waits behind callers' data.
    pub check_connection: Connection,
    failed: Mutex<Option<Instant>>,
    is_down: watch::Sender<bool>,
}

impl Pool {
    /// Reads the client's files, which blocks.
    pub fn new(sources: Vec<Source>, client: &ClientConfig) -> Result<Self, Error> {
        let sources = sources.into_iter().map(|source| (source, Vec::new())).collect();
        Ok(Self {
            dialer: client.dialer(true)?,
            state: State { sources, ..State::default() }.into(),
        })
    }

    /// The members, in order of address.
    pub async fn members(&self) -> Vec<Arc<Member>> {
        let mut state = self.state.lock().await;
        if !state.sources.is_empty() && state.read.is_none_or(|time| time.elapsed() >= FRESH) {
            state.refresh(&self.dialer).await;
        }
        state.members.values().cloned().collect()
    }

    /// The members in the order in which to try them for `key`. All who have the same members get
    /// the same order, and a member that comes or goes moves only its own share of the keys.
    pub async fn in_order(&self, key: &str) -> Vec<Arc<Member>> {
        let mut members = self.members().await;
        members.sort_by_cached_key(|member| {
            let weight: [u8; 32] = Sha256::digest(format!("{}/{key}", member.address)).into();
            (member.failed().filter(|time| time.elapsed() < DISTRUST), weight)
        });
        members
    }
}

/// A pool of one service that is embedded in this process.
impl From<Connection> for Pool {
    fn from(connection: Connection) -> Self {
        let members =
            [(String::new(), Member::new("this process".into(), || connection.clone()))].into();
        Self { dialer: Dialer::default(), state: State { members, ..State::default() }.into() }
    }
}

impl State {
    async fn refresh(&mut self, dialer: &Dialer) {
        let mut members = BTreeMap::new();
        for (source, addresses) in &mut self.sources {
            let read = timeout(SOURCE_TIMEOUT, source.addresses()).await;
            match read.map_err(io::Error::from).flatten() {
                Ok(found) => *addresses = found,
                Err(error) => {
                    tracing::warn!(%error, %source, kept = addresses.len(), "cannot read a list of members")
                }
            }
            for address in addresses {
                let text = address.to_string();
                let member = self.members.get(&text).cloned().unwrap_or_else(|| {
                    Member::new(text.clone(), || dialer.connect(address, source.server_name()))
                });
                members.insert(text, member);
            }
        }
        (self.members, self.read) = (members, Some(Instant::now()));
    }
}

impl Member {
    fn new(address: String, connect: impl Fn() -> Connection) -> Arc<Self> {
        let (failed, is_down) = Default::default();
        Arc::new(Self {
            address,
            connection: connect(),
            check_connection: connect(),
            failed,
            is_down,
        })
    }

    /// Notes how a check of its health has gone.
    pub fn set_down(&self, is_down: bool) {
        self.set_failed(is_down);
        self.is_down.send_replace(is_down);
    }

    /// Waits until the next check that fails.
    pub async fn found_down(&self) {
        let mut checks = self.is_down.subscribe();
        while checks.changed().await.is_ok() && !*checks.borrow_and_update() {}
    }

    /// Notes how a call has gone.
    pub fn set_failed(&self, has_failed: bool) {
        *self.failed.lock().unwrap_or_else(PoisonError::into_inner) = has_failed.then(Instant::now);
    }

    fn failed(&self) -> Option<Instant> {
        *self.failed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

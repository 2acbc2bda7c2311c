//! Garbage collection, in rounds of two passes.
//!
//! The first pass publishes a list of what nothing refers to. A publisher that wants any of it
//! spares it first. The second pass waits out a grace period and every publisher that has not seen
//! the list, and then deletes what is neither spared nor referred to by then.

mod round;

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
pub(crate) use round::{Condemned, CondemnedCache};

use self::round::Round;
use crate::{
    Error, Result, Store,
    backend::{Object, PARALLEL_REQUESTS},
    census::Census,
    id::unique_name,
    key::{Key, Kind},
    lease::{Lease, leases},
};

/// Every publisher holds the list in memory. What does not fit waits for the next round.
const MAX_CONDEMNED: usize = 500_000;

/// How to collect garbage.
#[derive(Clone, Copy, Debug)]
pub struct GcOptions {
    /// The least time between a round's passes. With none, one call makes both.
    pub grace: Duration,
    /// Report what would happen, and write nothing.
    pub dry_run: bool,
}

/// A number of objects and their stored size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How many objects.
    pub objects: u64,
    /// Their size in the store.
    pub bytes: u64,
}

/// What a collection did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GcReport {
    /// What was deleted.
    pub deleted: Tally,
    /// What awaits a second pass.
    pub condemned: Tally,
    /// When the grace period of what is condemned ends.
    pub due_time: Option<SystemTime>,
}

impl<'a> FromIterator<&'a Object> for Tally {
    fn from_iter<I: IntoIterator<Item = &'a Object>>(objects: I) -> Self {
        objects.into_iter().fold(Self::default(), |sum, object| Self {
            objects: sum.objects + 1,
            bytes: sum.bytes + object.size,
        })
    }
}

impl Store {
    /// Ends the round that is under way if it is due, and starts the next.
    pub async fn collect_garbage(&self, options: GcOptions) -> Result<GcReport> {
        if options.dry_run {
            return self.foresee(options.grace).await;
        }
        let lease = Lease::take(self, &Key::collectors()).await?;
        let report = Collector { store: self, lease: &lease, grace: options.grace }.run().await;
        lease.end().await;
        report
    }

    async fn foresee(&self, grace: Duration) -> Result<GcReport> {
        let round = Round::current(self).await?;
        let condemned = Condemned::current(self).await?;
        let due = grace.is_zero() || round.as_ref().is_some_and(|round| round.is_due(grace));
        let garbage = Census::take(self).await?.garbage(self, |_| false).await?;
        let (deleted, waiting): (Vec<_>, Vec<_>) = garbage.iter().partition(|object| {
            grace.is_zero()
                || (due && condemned.as_ref().is_some_and(|c| c.keys.contains(&object.key)))
        });
        let start_time =
            round.filter(|_| !due).map_or_else(SystemTime::now, |round| round.start_time);
        Ok(GcReport {
            due_time: start_time.checked_add(grace).filter(|_| !waiting.is_empty()),
            deleted: deleted.into_iter().collect(),
            condemned: waiting.into_iter().collect(),
        })
    }
}

struct Collector<'a> {
    store: &'a Store,
    lease: &'a Lease,
    grace: Duration,
}

impl Collector<'_> {
    async fn run(&self) -> Result<GcReport> {
        let others = self.live_leases(&Key::collectors()).await?;
        if others.iter().any(|(key, _)| key != self.lease.key()) {
            let cause = "another collection is running, or died less than three minutes ago";
            return Err(Error::unavailable(self.store.location(), cause));
        }
        self.store.backend.clear_staging().await?;

        let mut deleted = Vec::new();
        let mut pending = Round::current(self.store).await?;
        if let Some(round) = &pending
            && self.may_end(round).await?
        {
            deleted = self.second_pass(round).await?;
            pending = None;
        }
        if pending.is_none() {
            pending = self.first_pass().await?;
            if let Some(round) = &pending
                && self.may_end(round).await?
            {
                deleted.extend(self.second_pass(round).await?);
                pending = None;
            }
        }
        Ok(GcReport {
            deleted: deleted.iter().collect(),
            condemned: pending.as_ref().map(Round::tally).unwrap_or_default(),
            due_time: pending.and_then(|round| round.start_time.checked_add(self.grace)),
        })
    }

    async fn first_pass(&self) -> Result<Option<Round>> {
        let backend = &self.store.backend;
        let leftovers = backend.list(&Key::rounds()).await?;
        self.delete(leftovers.into_iter().map(|object| object.key).collect()).await?;

        let mut garbage = Census::take(self.store).await?.garbage(self.store, |_| false).await?;
        if garbage.is_empty() {
            return Ok(None);
        }
        // Records go first, since one that stays keeps its chunks.
        garbage.sort_by_cached_key(|object| is_chunk(&object.key));
        garbage.truncate(MAX_CONDEMNED);
        let Tally { objects, bytes } = garbage.iter().collect();
        let id = unique_name();
        let keys = garbage.into_iter().map(|object| object.key).collect();
        backend.put_record(&Key::condemned(&id), &Condemned { round: id.clone(), keys }).await?;

        let round = Round { id, start_time: SystemTime::now(), objects, bytes };
        self.lease.check()?;
        backend.put_record(&Key::round(), &round).await?;
        Ok(Some(round))
    }

    async fn may_end(&self, round: &Round) -> Result<bool> {
        let publishers = self.live_leases(&Key::publishers()).await?;
        let all_know = publishers.iter().all(|(_, known)| known.as_ref() == Some(&round.id));
        Ok(all_know && round.is_due(self.grace))
    }

    async fn second_pass(&self, round: &Round) -> Result<Vec<Object>> {
        let condemned = Condemned::current(self.store).await?;
        let census = Census::take(self.store).await?;
        let marks = Key::spared(&round.id);
        let stays = |key: &Key| {
            !condemned.as_ref().is_some_and(|condemned| condemned.keys.contains(key))
                || census.has(&marks.mark(key))
        };
        let garbage = census.garbage(self.store, stays).await?;

        // In this order a collector that dies leaves no record without its chunks.
        let (chunks, records) = garbage.iter().map(|object| object.key.clone()).partition(is_chunk);
        self.delete(records).await?;
        self.delete(chunks).await?;
        let stale_marks = garbage.iter().map(|object| Key::damaged().mark(&object.key));
        self.delete(stale_marks.filter(|mark| census.has(mark)).collect()).await?;
        self.delete(vec![Key::round()]).await?;
        self.delete(vec![Key::condemned(&round.id)]).await?;
        Ok(garbage)
    }

    /// Each live lease in `folder` with the round that it knows. Removes those that have expired.
    async fn live_leases(&self, folder: &Key) -> Result<Vec<(Key, Option<String>)>> {
        let all = leases(&self.store.backend, folder).await?;
        let (live, expired): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, lease)| lease.is_live());
        self.delete(expired.into_iter().map(|(key, _)| key).collect()).await?;
        Ok(live.into_iter().map(|(key, lease)| (key, lease.round)).collect())
    }

    async fn delete(&self, keys: Vec<Key>) -> Result<()> {
        let delete = |key| async move {
            self.lease.check()?;
            self.store.backend.delete(&key).await
        };
        stream::iter(keys).map(delete).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }
}

fn is_chunk(key: &Key) -> bool {
    matches!(key.classify(), Some((_, Kind::Chunk)))
}

//! Streams the progress of some work ahead of its result.

use std::{
    collections::VecDeque,
    pin::pin,
    sync::{Mutex, PoisonError},
};

use futures::Stream;
use lamina_proto::v1::image_event::Event;
use tokio::sync::Notify;

/// Holds the events that the caller has not taken yet. A layer's newer progress replaces its older,
/// so the work never waits and a slow caller costs one event for each layer and warning.
#[derive(Default)]
pub(super) struct Progress {
    pending: Mutex<VecDeque<Event>>,
    news: Notify,
}

pub(super) enum Step<T> {
    Event(Event),
    Done(T),
}

impl Progress {
    pub fn observe(&self, event: Event) {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        let outdated = pending.iter_mut().find(|old| match (old, &event) {
            (Event::Progress(old), Event::Progress(new)) => {
                old.digest == new.digest && old.phase == new.phase
            }
            _ => false,
        });
        match outdated {
            Some(old) => *old = event,
            None => pending.push_back(event),
        }
        self.news.notify_one();
    }

    /// Drives `work`, yielding what it observes and then its result.
    pub fn during<T>(&self, work: impl Future<Output = T>) -> impl Stream<Item = Step<T>> {
        async_stream::stream! {
            let mut work = pin!(work);
            loop {
                let result = tokio::select! {
                    result = &mut work => Some(result),
                    () = self.news.notified() => None,
                };
                let events = std::mem::take(&mut *self.pending.lock().unwrap_or_else(PoisonError::into_inner));
                for event in events {
                    yield Step::Event(event);
                }
                if let Some(result) = result {
                    yield Step::Done(result);
                    break;
                }
            }
        }
    }
}

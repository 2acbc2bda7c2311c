//! One command's output, in a ring file with one writer and any number of readers.
//!
//! An attached reader holds a cursor that the writer never overruns. The writer then stops reading
//! the guest, whose pipe fills, so a slow reader slows its own command and costs no memory.

#[cfg(test)]
mod tests;

use std::{collections::HashMap, fs::File, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures::Stream;
use lamina_proto::{
    MAX_DATA_BYTES,
    inner::v1::ProcessRecord,
    v1::{Exit, Gap, Output, Process, output, process_event::Event},
};
use tokio::sync::watch;

use super::index::{Extent, Index};
use crate::{
    error::{Context, Error, Result},
    task::blocking,
};

/// How a reader relates to the command.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    /// Reads to the command's end, and loses nothing.
    Attached,
    /// Reads to the command's end, and may fall behind.
    Following,
    /// Reads what the log holds now.
    Snapshot,
}

pub(crate) struct Log {
    file: Arc<File>,
    state: watch::Sender<State>,
}

struct State {
    process: Process,
    index: Index,
    /// The next offset that each attached reader needs.
    cursors: HashMap<u64, u64>,
    next_cursor: u64,
}

enum Step {
    Read(Extent),
    Skip(u64),
    End(Option<Exit>),
    Wait,
}

impl Log {
    pub(super) fn new(file: File, record: ProcessRecord) -> Self {
        let process = record.process.unwrap_or_default();
        let index = Index::new(record.capacity, record.runs, process.output_bytes);
        let state = State { process, index, cursors: HashMap::new(), next_cursor: 0 };
        Self { file: Arc::new(file), state: watch::Sender::new(state) }
    }

    pub fn process(&self) -> Process {
        let state = self.state.borrow();
        Process { output_bytes: state.index.end(), ..state.process.clone() }
    }

    pub(super) fn record(&self, exit: Exit) -> ProcessRecord {
        let process = Some(Process { exit: Some(exit), ..self.process() });
        let state = self.state.borrow();
        ProcessRecord { process, capacity: state.index.capacity(), runs: state.index.runs() }
    }

    pub(super) fn set_pid(&self, pid: u32) {
        self.state.send_modify(|state| state.process.pid = pid);
    }

    pub(super) fn close(&self, exit: Exit) {
        self.state.send_modify(|state| state.process.exit = Some(exit));
    }

    /// Waits for attached readers where it must. Bytes that the disk refuses become a gap.
    pub async fn append(&self, stream: output::Stream, mut data: Bytes) {
        while !data.is_empty() {
            let next = self.state.borrow().index.next(stream, data.len() as u64);
            self.make_room(&next).await;
            let (file, part) = (
                self.file.clone(),
                data.split_to(usize::try_from(next.size).unwrap_or(data.len())),
            );
            let written =
                blocking(move || file.write_all_at(&part, next.position).doing(|| "write a log"))
                    .await;
            self.state.send_modify(|State { index, .. }| {
                index.push(&next);
                if let Err(error) = written {
                    tracing::warn!(?error, "output is lost");
                    index.discard_before(index.end());
                }
            });
        }
    }

    async fn make_room(&self, next: &Extent) {
        let discard = |state: &mut State| {
            let start = state.index.start_for(next);
            let unread =
                start > state.index.start() && state.cursors.values().any(|&cursor| cursor < start);
            if !unread {
                state.index.discard_before(start);
            }
            !unread
        };
        let mut changes = self.state.subscribe();
        while !self.state.send_if_modified(discard) && changes.changed().await.is_ok() {}
    }

    /// The process, its output from `offset` on, and its exit. An attached reader counts from this
    /// call, not from its first poll.
    pub fn read(
        self: Arc<Self>,
        mut offset: u64,
        reader: Reader,
    ) -> Result<impl Stream<Item = Result<Event>> + use<>> {
        let process = self.process();
        if offset > process.output_bytes {
            let written = process.output_bytes;
            return Err(Error::Invalid(format!(
                "offset {offset} is past the {written} bytes written so far"
            )));
        }
        let limit = (reader == Reader::Snapshot).then_some((process.output_bytes, process.exit));
        let cursor = (reader == Reader::Attached).then(|| Cursor::new(self.clone(), offset));
        let mut changes = self.state.subscribe();
        Ok(async_stream::try_stream! {
            yield Event::Process(process);
            loop {
                if let Some(cursor) = &cursor {
                    cursor.advance(offset);
                }
                let step = changes.borrow_and_update().step(offset, limit);
                match step {
                    Step::Read(extent) => {
                        let data = self.read_extent(&extent).await?;
                        // The writer may have come round meanwhile, and the next step is then a gap.
                        if self.state.borrow().index.start() <= offset {
                            let output = Output { stream: extent.stream.into(), offset, data };
                            offset += output.data.len() as u64;
                            yield Event::Output(output);
                        }
                    }
                    Step::Skip(size_bytes) => {
                        yield Event::Gap(Gap { offset, size_bytes });
                        offset += size_bytes;
                    }
                    Step::Wait if changes.changed().await.is_ok() => {}
                    Step::End(Some(exit)) => {
                        yield Event::Exit(exit);
                        break;
                    }
                    Step::Wait | Step::End(None) => break,
                }
            }
        })
    }

    async fn read_extent(&self, &Extent { position, size, .. }: &Extent) -> Result<Bytes> {
        let file = self.file.clone();
        let mut data = vec![0; usize::try_from(size).unwrap_or(usize::MAX).min(MAX_DATA_BYTES)];
        blocking(move || {
            file.read_exact_at(&mut data, position).doing(|| "read a log").map(|()| data.into())
        })
        .await
    }
}

impl State {
    fn step(&self, offset: u64, limit: Option<(u64, Option<Exit>)>) -> Step {
        match (limit, self.index.find(offset)) {
            (Some((end, exit)), _) if offset >= end => Step::End(exit),
            (_, Some(extent)) => Step::Read(extent),
            _ if offset < self.index.start() => Step::Skip(self.index.start() - offset),
            _ if self.process.exit.is_some() => Step::End(self.process.exit),
            _ => Step::Wait,
        }
    }
}

/// An attached reader's hold on the writer.
struct Cursor {
    log: Arc<Log>,
    id: u64,
}

impl Cursor {
    fn new(log: Arc<Log>, offset: u64) -> Self {
        let mut id = 0;
        log.state.send_modify(|state| {
            id = state.next_cursor;
            state.next_cursor += 1;
            state.cursors.insert(id, offset);
        });
        Self { log, id }
    }

    fn advance(&self, offset: u64) {
        self.log
            .state
            .send_if_modified(|state| state.cursors.insert(self.id, offset) != Some(offset));
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.log.state.send_if_modified(|state| state.cursors.remove(&self.id).is_some());
    }
}

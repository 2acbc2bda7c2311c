use std::time::Duration;

use futures::TryStreamExt;
use lamina_proto::v1::output::Stream::{Stderr, Stdout};
use tokio::time::timeout;

use super::*;

fn log(capacity: u64) -> Arc<Log> {
    Arc::new(Log::new(
        tempfile::tempfile().unwrap(),
        ProcessRecord { capacity, ..Default::default() },
    ))
}

/// Stdout as it is, stderr in capitals, a gap as its size, and the exit as a full stop.
async fn transcript(events: impl Stream<Item = Result<Event>>) -> String {
    let text = events.map_ok(|event| match event {
        Event::Process(_) => String::new(),
        Event::Output(output) if output.stream() == Stderr => {
            String::from_utf8_lossy(&output.data).to_uppercase()
        }
        Event::Output(output) => String::from_utf8_lossy(&output.data).into(),
        Event::Gap(gap) => format!("<{}>", gap.size_bytes),
        Event::Exit(_) => ".".into(),
    });
    text.try_collect().await.unwrap()
}

#[tokio::test]
async fn an_attached_reader_gets_more_than_the_log_holds() {
    let log = log(4);
    let events = log.clone().read(0, Reader::Attached).unwrap();
    let write = async {
        log.append(Stdout, "abcdefghij".into()).await;
        log.append(Stderr, "klmnop".into()).await;
        log.close(Exit::default());
    };
    assert_eq!(tokio::join!(transcript(events), write).0, "abcdefghijKLMNOP.");
}

#[tokio::test]
async fn other_readers_are_told_of_a_gap() {
    let log = log(4);
    let follower = log.clone().read(0, Reader::Following).unwrap();
    log.append(Stdout, "abcdefghij".into()).await;
    assert_eq!(transcript(log.clone().read(2, Reader::Snapshot).unwrap()).await, "<4>ghij");
    log.close(Exit::default());
    assert_eq!(transcript(follower).await, "<6>ghij.");
}

#[tokio::test(start_paused = true)]
async fn the_writer_waits_for_an_attached_reader_until_it_leaves() {
    let log = log(4);
    let stalled = log.clone().read(0, Reader::Attached).unwrap();
    let mut write = std::pin::pin!(log.append(Stdout, "abcdefgh".into()));
    assert!(timeout(Duration::from_secs(60), &mut write).await.is_err());
    assert_eq!(log.process().output_bytes, 4);
    drop(stalled);
    write.await;
    assert_eq!(log.process().output_bytes, 8);
}

#[tokio::test]
async fn output_that_the_disk_refuses_becomes_a_gap() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    let log = Arc::new(Log::new(full, ProcessRecord { capacity: 64, ..Default::default() }));
    log.append(Stdout, "abc".into()).await;
    assert_eq!(transcript(log.read(0, Reader::Snapshot).unwrap()).await, "<3>");
}

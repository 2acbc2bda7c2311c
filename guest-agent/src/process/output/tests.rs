use std::{
    cell::RefCell,
    future::{pending, ready},
    io::{PipeWriter, Write},
    thread,
};

use super::*;

fn pipe() -> (Pipe, PipeWriter) {
    let (reader, writer) = io::pipe().unwrap();
    (Pipe::new(reader.into()).unwrap(), writer)
}

async fn collect(pipe: Pipe, cutoff: impl Future) -> Vec<u8> {
    let all = RefCell::new(Vec::new());
    relay(pipe, cutoff, |piece| async { all.borrow_mut().extend(piece) }).await.unwrap();
    all.into_inner()
}

#[tokio::test]
async fn everything_arrives_up_to_the_end() {
    let (reader, mut writer) = pipe();
    thread::spawn(move || writer.write_all(&vec![7; 1 << 20]).unwrap());
    assert_eq!(collect(reader, pending::<()>()).await, vec![7; 1 << 20]);
}

#[tokio::test]
async fn the_cutoff_loses_nothing_written_before_it_and_breaks_no_writer() {
    let (reader, mut writer) = pipe();
    writer.write_all(b"last words").unwrap();
    assert_eq!(collect(reader, ready(())).await, b"last words");
    tokio::task::spawn_blocking(move || writer.write_all(&vec![0; 1 << 20]))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_writer_that_keeps_up_does_not_outlast_the_cutoff() {
    let (reader, writer) = pipe();
    let refill = |_| async { (&writer).write_all(&[0; 4096]).unwrap() };
    refill(Bytes::new()).await;
    relay(reader, ready(()), refill).await.unwrap();
}

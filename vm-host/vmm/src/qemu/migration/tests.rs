use std::{
    io::{IoSliceMut, Write},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::net},
    thread,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::Value;

use super::*;

#[test]
fn a_state_names_its_machine_but_cannot_add_options() {
    let name = format!("{MACHINE_FAMILY}7.2");
    let length = u32::try_from(name.len()).unwrap().to_be_bytes();
    let state = |name: &str| [b"QEVM\0\0\0\x03\x07", &length[..], name.as_bytes()].concat();
    assert_eq!(machine(&state(&format!("{name}\x01more"))), Some(&*name));
    assert_eq!(machine(&state(&name.replace('.', ","))), None);
    assert_eq!(machine(&[]), None);
}

/// A QEMU whose migration always gets the main lock before the command is answered.
fn answer_late(monitor: OwnedFd, state: &[u8]) {
    let (mut monitor, mut channel) = (net::UnixStream::from(monitor), None);
    loop {
        let (mut text, mut space) = ([0; 1024], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut text)];
        let size = recvmsg(&monitor, buffers, &mut control, RecvFlags::empty()).unwrap().bytes;
        if size == 0 {
            return;
        }
        if let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() {
            channel = fds.next().map(net::UnixStream::from);
        }
        for command in serde_json::Deserializer::from_slice(&text[..size]).into_iter::<Value>() {
            let id = &command.unwrap()["id"];
            if id == "migrate" {
                let mut channel = channel.take().unwrap();
                channel.set_nonblocking(false).unwrap();
                channel.write_all(state).unwrap();
            }
            writeln!(monitor, "{}", json!({ "id": id, "return": { "status": "completed" } }))
                .unwrap();
        }
    }
}

#[tokio::test]
async fn a_state_that_fills_its_channel_before_the_answer_is_saved() {
    let ((mut monitor, far), state) = (Monitor::pair().unwrap(), vec![7; 8 << 20]);
    let sent = state.clone();
    thread::spawn(move || answer_late(far, &sent));
    assert!(save(&mut monitor).await.unwrap() == state);
}

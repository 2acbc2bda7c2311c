//! Turns errors into words and exit statuses.

use std::{error::Error, io};

use lamina_proto::Reason;
use rustix::process::Signal;
use tonic::Status;

use crate::output::notice;

/// How most commands fail.
pub const FAILED: u8 = 1;
/// The arguments make no sense.
pub const USAGE: u8 = 2;
/// How those fail whose status is otherwise a guest command's.
pub const NOT_RUN: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A signal ended the work, which a shell shows by the status alone.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted(pub Signal);

/// Prints `error` and gives its exit status, which is `otherwise` unless it has its own.
pub fn report(error: &anyhow::Error, otherwise: u8) -> u8 {
    let reader_left = error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    let signal = error
        .downcast_ref()
        .map(|Interrupted(signal)| *signal)
        .or(reader_left.then_some(Signal::PIPE));
    if let Some(signal) = signal {
        return u8::try_from(128 + signal.as_raw()).unwrap_or(otherwise);
    }
    notice(&describe(error));
    match reason(error) {
        Some(Reason::CommandNotExecutable) => NOT_EXECUTABLE,
        Some(Reason::CommandNotFound) => NOT_FOUND,
        _ => otherwise,
    }
}

/// The reason that a service gave, if the error came from one.
pub fn reason(error: &anyhow::Error) -> Option<Reason> {
    error.chain().find_map(|cause| Reason::of(cause.downcast_ref()?))
}

/// Each cause once, with the reason's token at the end of the first line.
pub fn describe(error: &anyhow::Error) -> String {
    let words = |cause: &(dyn Error + 'static)| match cause.downcast_ref::<Status>() {
        Some(status) if status.message().is_empty() => status.code().description().to_owned(),
        Some(status) => status.message().to_owned(),
        None => cause.to_string(),
    };
    let join = |text: String, cause: String| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    };
    let mut text = error.chain().map(words).reduce(join).unwrap_or_default();
    if let Some(reason) = reason(error) {
        text.insert_str(text.find('\n').unwrap_or(text.len()), &format!(" [{}]", reason.token()));
    }
    text
}

//! Flags that several commands share, and how they become requests.

mod command;
mod spec;
pub mod values;

pub use command::{CommandArgs, ProcessArgs};
pub use spec::{Pull, SpecArgs};

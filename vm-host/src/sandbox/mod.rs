//! What a host does to sandboxes: create, start, stop, delete, branch and watch them.

mod branch;
mod control;
mod create;
mod disk;
mod holds;
mod layout;
pub(crate) mod spec;
mod start;
mod watch;

pub(crate) use self::{holds::renew_holds, watch::has_labels};

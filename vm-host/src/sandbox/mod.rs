//! What a host does to sandboxes: create, start, stop, delete, clone, commit and watch them.

mod clone;
mod commit;
mod control;
mod create;
mod disk;
mod holds;
mod layout;
mod shares;
pub(crate) mod spec;
mod start;
mod watch;

pub(crate) use self::watch::has_labels;

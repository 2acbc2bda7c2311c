//! The service that runs sandboxes.
//!
//! A [`Host`] keeps nothing that matters in memory. Each sandbox is a record on disk and, while it
//! runs, a supervisor process that owns its VM. So a host can exit and come back, and several can
//! share one home.
//!
//! `host` builds the services below, each from only those that it uses, and `api` serves them.
//!
//! ```text
//!                       fleet ───────┐
//! commit ──► visits ──► power ──► sandboxes ──► launcher ──► images ──► blobs, builders
//!                                    │             └───────► supervisors ◄── drain, inspection, logs
//!                                    ├────────► snapshots ──► blobs, builders
//!                                    └────────► admission, reservations ◄── maintenance
//! ```

mod admission;
mod api;
mod blobs;
mod builders;
mod commit;
mod config;
mod drain;
mod fleet;
mod gauges;
mod host;
mod images;
mod inspection;
mod launcher;
mod logs;
mod maintenance;
mod mounts;
mod power;
mod reservations;
mod sandboxes;
mod snapshots;
mod supervisors;
mod templates;
mod turns;
mod visits;

pub use config::Config;
pub use host::{Host, OpenError, copier, reconcile_holds, run_if_helper};
pub use lamina_vmm::{Machine, QEMU_PACKAGE};

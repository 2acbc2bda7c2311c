//! Runs one VM on QEMU or crosvm, with its pack, its shared folders and its jail.
//!
//! All that depends on the VMM is behind one trait, in `backend`, and all that depends on the
//! architecture is in `arch`. The guest agent, the preload library and the virtio-fs server are built
//! with this crate, and embedded in it.

mod arch;
mod backend;
mod child;
mod console;
mod crosvm;
mod hardware;
mod initramfs;
pub mod jail;
mod machine;
mod namespaces;
mod pack;
mod parts;
mod placeholder;
pub mod provenance;
mod qemu;
mod share;
mod vm;

pub use arch::QEMU_PACKAGE;
pub use console::Console;
pub use hardware::{Access, Hardware, Nic, Origin, Program, Share, Tap, memory_bytes, page_bytes};
pub use machine::{Machine, TrialSettings};
pub use pack::Remapper;
pub use vm::{Failure, Vm};

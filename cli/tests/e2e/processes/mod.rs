//! Commands in a sandbox. A boot costs seconds, so each test makes many checks on one sandbox.

mod client;
mod exec;
mod exhaustion;
mod image;
mod logs;
mod reference;
mod terminal;
mod throughput;

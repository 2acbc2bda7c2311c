//! Egress policies and forwarded ports.

mod lifetime;
mod policies;
mod ports;
mod workloads;
mod world;

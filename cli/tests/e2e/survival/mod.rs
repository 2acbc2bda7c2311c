//! Hosts under crashes, outages, damage and load.

mod admission;
mod cache;
mod faults;
mod jail;
mod services;

//! What Lamina's services share: addresses, listeners, clients, configuration and logging.

mod address;
mod client;
pub mod config;
pub mod logging;
mod server;
pub mod unix;

pub use address::{Address, InvalidAddress};
pub use client::{connect, connect_over};
pub use server::{ListenError, Listener, Services, serve, serve_in_memory};

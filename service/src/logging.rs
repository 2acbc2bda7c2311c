//! Logs, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

/// Starts logging what `LAMINA_LOG` asks for, or else what `default_filter` does, such as `"info"`.
pub fn init(default_filter: &str) {
    let filter = EnvFilter::new(std::env::var("LAMINA_LOG").as_deref().unwrap_or(default_filter));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .init();
}

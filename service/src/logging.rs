//! Logs, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

use crate::access::AUDIT_TARGET;

/// Starts logging what `LAMINA_LOG` asks for, or else what `default_filter` does, such as `"info"`.
pub fn init(default_filter: &str) {
    start(&filter(default_filter));
}

/// The same for a service, whose audit lines go only if `LAMINA_LOG` says `audit=off`.
pub fn init_service() {
    start(&format!("{AUDIT_TARGET}=info,{}", filter("info")));
}

fn filter(default: &str) -> String {
    std::env::var("LAMINA_LOG").unwrap_or_else(|_| default.into())
}

fn start(filter: &str) {
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        .init();
}

//! The builder over gRPC, with a folder as its store and mock registries on loopback.

#![allow(clippy::unwrap_used)]

mod auth;
mod commit;
mod faults;
mod guards;
mod import;
mod pull;
mod push;
mod routes;
mod sharing;
mod support;

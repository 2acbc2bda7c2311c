//! Layers in, trees out: checked against a model, real tar programs, `fsck.erofs` and the kernel.

#![allow(clippy::unwrap_used, reason = "helpers fail their tests by panicking")]

mod blobs;
mod forms;
mod model;
mod refusals;
mod stacking;
mod stacks;
mod streams;
mod support;
mod writers;

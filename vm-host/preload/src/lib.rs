//! Preloaded into a VMM, for what neither VMM can do by itself.

#![allow(unsafe_code)]

mod mmap;
mod remap;
mod space;
mod sys;

//! Garbage collection.

mod round;

pub(crate) use round::{Condemned, CondemnedCache};

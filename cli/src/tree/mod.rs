//! Trees of local files to and from tar, for `sandbox cp`.

mod folder;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub use pack::pack;
pub use unpack::unpack;

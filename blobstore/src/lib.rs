//! Records and chunks, on S3 or in a folder.
//!
//! A [`Blob`] is a list of chunks, each named by the hash of its plain bytes. Records give blobs
//! their meaning: a [`RefRecord`] names an [`ImageRecord`], which names the blobs of its layers.
//! Anyone reads through a [`Store`]. Builders write through a [`Publisher`], which keeps garbage
//! collection away from what they write and reuse. `docs/store.md` describes the format.

mod api;
mod backend;
mod blob;
mod booking;
mod custody;
mod error;
mod gc;
mod hold;
mod inventory;
mod key;
mod lease;
mod location;
mod marked;
mod publisher;
mod quota;
mod record;
mod start;
mod store;
mod subject;
#[cfg(test)]
mod tests;
mod unique;
mod verify;
mod versioned;

pub use blob::{Blob, Chunk, ChunkList};
pub use booking::Booking;
pub use custody::{Custody, Standing};
pub use error::{Error, ErrorKind, Result};
pub use gc::{GcOptions, GcReport, Holdup, Tally};
pub use hold::Hold;
pub use location::Location;
pub use publisher::{BlobCopy, BlobWriter, Copier, Publisher};
pub use quota::Quotas;
pub use record::{
    ImageLayer, ImageRecord, LayerRecord, RefRecord, RefSource, Revision, SnapshotRecord,
    StoredImage,
};
pub use store::{NamingError, Store};
pub use subject::Subject;
pub use verify::VerifyReport;

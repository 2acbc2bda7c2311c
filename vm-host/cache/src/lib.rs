//! A host's blobs, one file each.

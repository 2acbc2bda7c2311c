//! Maps blobs over a VMM's pmem placeholder.

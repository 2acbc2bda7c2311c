//! Writes and reads the EROFS format.

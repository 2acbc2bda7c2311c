//! Records and chunks, on S3 or in a folder.

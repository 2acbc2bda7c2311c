//! Turns an OCI layer into EROFS, and layers into merged metadata.

//! The stateless service that turns OCI images into EROFS blobs.

//! The service that runs sandboxes.

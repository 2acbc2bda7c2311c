//! What Lamina's services share.

//! Finds or builds the guest kernel.

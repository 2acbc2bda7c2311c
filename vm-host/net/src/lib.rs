//! A sandbox's network and its egress policy.

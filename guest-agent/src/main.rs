//! PID 1 of a Lamina guest.

fn main() {}

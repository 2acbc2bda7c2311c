"""A fleet on loopback, and a load generator for any fleet. `scripts/fleet` runs both."""

"""What `scripts/test-fleet` runs."""

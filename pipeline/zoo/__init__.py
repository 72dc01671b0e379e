"""The zoo file, read into typed objects."""

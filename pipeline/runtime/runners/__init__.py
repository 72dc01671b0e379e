"""Running each backend's artifact."""

"""convert-fleet: a build system for models."""

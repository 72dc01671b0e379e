"""From a zoo to the stages that convert it, and which of them are cached."""

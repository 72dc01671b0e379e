"""From a user's data to batches of model inputs."""

"""A user's data, read as a stream and made into batches of model inputs."""

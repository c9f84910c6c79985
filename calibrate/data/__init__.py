"""From files, arrays and streams to batches of model inputs."""

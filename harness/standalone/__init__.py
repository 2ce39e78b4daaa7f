"""The checks in a user's own process: on a subject, or on any function with example inputs."""

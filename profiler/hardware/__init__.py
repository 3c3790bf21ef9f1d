"""The GPUs that we know by name."""

"""Goes on the engine's PYTHONPATH, so it holds the probe and nothing else."""

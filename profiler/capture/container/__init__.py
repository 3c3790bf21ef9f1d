"""Runs an engine in its container image, through Docker or Apptainer."""

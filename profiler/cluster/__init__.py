"""Runs a sweep as jobs of Slurm or Kubernetes."""

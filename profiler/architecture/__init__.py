"""Finds a model's config, and turns it into parameters and cache layers."""

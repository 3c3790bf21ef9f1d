"""The ways to get records."""

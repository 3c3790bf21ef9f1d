"""What runs inside vLLM's own environment. This folder goes on its PYTHONPATH."""

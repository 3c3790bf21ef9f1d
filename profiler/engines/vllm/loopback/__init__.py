"""A folder for the server's PYTHONPATH. vLLM finds the plugin by the dist-info beside it."""

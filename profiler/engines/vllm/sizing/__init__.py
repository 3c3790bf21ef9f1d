"""How vLLM divides a device's memory: its defaults, its profile run, its KV layout, its budget."""

"""How TGI divides a device's memory: its defaults, and its warm-up."""

"""What runs in the Python that has torch. It imports nothing of kvscope."""

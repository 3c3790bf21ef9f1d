{"model": "Qwen/Qwen3-8B", "engine": {"name": "tgi", "image": "example.org/tgi:3.3.7"}}

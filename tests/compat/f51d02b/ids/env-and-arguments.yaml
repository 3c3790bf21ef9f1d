{"model": "Qwen/Qwen3-8B", "engine": {"version": "0.35.0"}, "env": {"A": "1", "HF_TOKEN": "made-up"}, "extra_args": ["--seed", 1, "--api-key", "made-up"]}

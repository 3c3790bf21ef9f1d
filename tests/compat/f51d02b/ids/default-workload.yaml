{"model": "Qwen/Qwen3-8B", "engine": {"version": "0.35.0"}, "workload": {}}

{"model": "Qwen/Qwen3-8B", "engine": {"version": "0.35.0"}, "workload": {"concurrency": 2, "prompt_tokens": [17, 33], "output_tokens": 8}}

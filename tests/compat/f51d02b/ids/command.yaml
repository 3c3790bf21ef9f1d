{"model": "Qwen/Qwen3-8B", "engine": {"command": "vllm-stand-in --api-key made-up"}}

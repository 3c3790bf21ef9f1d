{"model": "Qwen/Qwen3-8B", "engine": {"image": "./vllm.sif", "version": "0.35.0"}}

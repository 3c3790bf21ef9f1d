{"model": "Qwen/Qwen3-8B", "engine": {"image": "example.org/vllm:v0.35.0", "runtime": "docker"}}

{"model": "Qwen/Qwen3-8B", "sweep": {"engine_version": [0.34, 0.35], "compile_cache": ["shared", "cold", "warm"]}}

{"model": "../model", "engine": {"command": ["vllm-stand-in"], "version": "0.35.0"}, "workload": {"prompt_tokens": 5000}}

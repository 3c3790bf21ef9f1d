{"model": "../model", "engine": {"command": ["vllm-stand-in"], "version": "0.35.0"}, "settings": {"tp": 4}}

{"model": "../model", "engine": {"command": ["vllm-stand-in"], "version": "0.35.0"}, "env": {"STAND_IN_FAULT": "hang"}, "timeouts": {"startup": 1}}

{"model": "../model", "engine": {"name": "transformers", "command": ["hf-stand-in"]}, "settings": {"load_format": "dummy", "max_num_seqs": 8}}

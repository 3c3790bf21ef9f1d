{"model": "../model", "engine": {"name": "tgi", "version": "3.3.7"}, "settings": {"max_model_len": 1024}}

"""Requests as people write them."""

import json

from profiler.core.request import Request, parse_request
from profiler.core.settings import SETTING_NAMES, canonical_name
from profiler.engines.vllm.serve_line import effect_of


def read_request(data: object) -> Request:
    """A vLLM argument among the settings that we know of but do not model is taken as its flag."""
    if not isinstance(data, dict) or not isinstance(data.get("settings"), dict):
        return parse_request(data)
    settings, flags = {}, []
    for key, value in data["settings"].items():
        name = canonical_name(str(key))
        if name in SETTING_NAMES or effect_of(name) == "unknown":
            settings[key] = value
        elif value is not None and value is not False:
            flags.append(f"--{name.replace('_', '-')}")
            flags += (
                [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
            )
    request = parse_request(data | {"settings": settings})
    return request.replace(extra_args=(*request.extra_args, *flags))

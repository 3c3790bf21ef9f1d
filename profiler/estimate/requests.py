"""Requests as people write them."""

import json

from profiler.core.request import Request, parse_request
from profiler.core.settings import SETTING_NAMES, canonical_name
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.engines.registry import get_engine


def read_request(data: object) -> Request:
    """An argument of the default engine that is not one of our settings is taken as its flag."""
    if not isinstance(data, dict) or not isinstance(data.get("settings"), dict):
        return parse_request(data)
    settings, flags = {}, []
    for key, value in data["settings"].items():
        name = canonical_name(str(key))
        if name in SETTING_NAMES or not get_engine(DEFAULT_ENGINE).has_argument(name):
            settings[key] = value
        elif value is not None and value is not False:
            flags.append(f"--{name.replace('_', '-')}")
            flags += (
                [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
            )
    request = parse_request(data | {"settings": settings})
    return request.replace(extra_args=(*request.extra_args, *flags))

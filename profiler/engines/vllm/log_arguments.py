"""Reads the settings out of the Python objects that vLLM prints as it starts."""

import ast
import json
import re
import warnings
from typing import Any

from profiler.core.readings import valid_settings
from profiler.core.settings import GRAPH_MODES, SETTING_NAMES, canonical_name
from profiler.engines.vllm.arguments import IGNORED, SETTING_ROWS, argument_named
from profiler.engines.vllm.command_line import flag_of

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[(\[{}\]),]""")
_FIELD = re.compile(r"""\s*['"]?(\w+)['"]?\s*[=:]\s*(.*)""", re.S)
_ENUM = re.compile(r"<?\w+\.(\w+)(?:$|: ?)")
_GRAPH_MODE = re.compile(
    rf"""cudagraph_mode['"]: ?(?:<CUDAGraphMode\.|['"])({"|".join(GRAPH_MODES)})\b"""
)
_CAPTURE_SIZES = re.compile(r"""(?:['"]|cudagraph_)capture_sizes['"]: ?\[([\d, ]{1,9999})\]""")
_RENAMED = {"max_seq_len": "max_model_len", "chunked_prefill_enabled": "enable_chunked_prefill"}
_NOT_SET: tuple[Any, ...] = (None, "auto", "", [], {})
_DEFAULTS_IN_FULL_DUMPS = {"gpu_memory_utilization": 0.9, "max_num_seqs": 256, "block_size": 16}
"""Those of the old releases, which print every argument."""
_NO_FLAGS = ("model", "model_tag", "compilation_config", "subparser", "dispatch_function")


def read_fields(text: str) -> dict[str, Any]:
    """Take `a=1, b=(2, 3)` or `'a': 1}`. A last field that nothing closes may be cut short."""
    fields, depth, start = {}, 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            if field := _FIELD.match(text[start : token.start()]):
                fields[_RENAMED.get(field[1], field[1])] = _value(field[2].strip())
            start = token.end()
        if depth < 0:
            break
    return fields


def _value(text: str) -> object:
    if named := _ENUM.match(text) if not text[:1].isdigit() else None:
        return named[1].lower()
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        return json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text.partition(" ")[0]  # a bare word, or an object


def graph_settings(text: str) -> dict[str, Any]:
    mode, sizes = _GRAPH_MODE.search(text), _CAPTURE_SIZES.search(text)
    return valid_settings(
        {
            "cudagraph_mode": mode and mode[1],
            "cudagraph_capture_sizes": sizes and sizes[1].split(","),
        }
    )


def settings_in(fields: dict[str, Any]) -> dict[str, Any]:
    return valid_settings({canonical_name(k): v for k, v in fields.items() if v not in _NOT_SET})


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if value != _DEFAULTS_IN_FULL_DUMPS.get(name, SETTING_ROWS[name].neutral)
    }


def unmodelled_flags(fields: dict[str, Any], lists_defaults: bool) -> list[str]:
    """The arguments that are not settings and may bear on memory, as flags."""
    flags = []
    for name, value in fields.items():
        is_off = value in _NOT_SET or not value or (name.endswith("parallel_size") and value == 1)
        is_known = name in _NO_FLAGS or canonical_name(name) in SETTING_NAMES
        row = argument_named(name)
        is_harmless = (row and row.support is IGNORED) or name == "async_scheduling"  # the default
        may_be_default = lists_defaults and not (row and row.enables_feature)
        if not (is_off or is_known or is_harmless or may_be_default):
            flags.append(flag_of(name))
            flags += (
                [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
            )
    return flags

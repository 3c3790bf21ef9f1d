"""Reads the flags of `text-generation-launcher` back into settings."""

import re
import shlex
from collections.abc import Sequence

from profiler.core.errors import InputError
from profiler.core.request import Request, parse_request
from profiler.engines.registry import get_engine
from profiler.engines.tgi.flags import FLAGS, given_options

_LAUNCHER = "text-generation-launcher"
_OUR_FLAGS = {flag: f"--{name}" for name, flag in FLAGS.items()} | {"--model-id": "--model"}
_OUR_WORDS = {
    ("--cuda-graphs", "0"): ["--cudagraph_mode", "NONE"],
    ("--kv-cache-dtype", "fp8_e4m3fn"): ["--kv_cache_dtype", "fp8_e4m3"],
    ("--quantize", "bitsandbytes"): ["--quantization", "bitsandbytes-8bit"],
    ("--quantize", "bitsandbytes-nf4"): ["--quantization", "bitsandbytes"],
}


def respelled(words: Sequence[str]) -> list[str]:
    """TGI's flags under the names of our settings. Other words stay as they are."""
    split: list[str] = []
    for word in words:
        try:
            parts = shlex.split(word.replace("\\\n", " ")) if f"{_LAUNCHER} " in word else [word]
        except ValueError as error:
            raise InputError(f"Cannot read the launcher's line: {error}.") from error
        for part in parts:
            split += part.split("=", 1) if re.match(r"--[\w-]+=", part) else [part]
    ours: list[str] = []
    for before, word in zip(["", *split], split, strict=False):
        if (before, word) in _OUR_WORDS:
            ours[-1:] = _OUR_WORDS[before, word]
        elif not word.endswith(_LAUNCHER):
            ours.append(_OUR_FLAGS.get(word, word))
    return ours


def with_every_setting(request: Request) -> Request:
    """A setting may hide among the flags, or in the variable that stands for its flag."""
    variables = [
        pair for pair in given_options((), request.env).items() if pair[0] in FLAGS.values()
    ]
    engine = get_engine(request.engine)
    from_env = engine.parse_command([word for pair in variables for word in pair])
    line = engine.parse_command([request.model, *request.extra_args])
    settings = from_env.settings | request.settings.given() | line.settings
    return parse_request(dict(request) | {"settings": settings, "extra_args": line.extra_args})

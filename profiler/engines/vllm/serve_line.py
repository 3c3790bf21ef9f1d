"""Reads the flags of `vllm serve` back into settings, and knows which others bear on memory."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from profiler.core.errors import InputError, did_you_mean
from profiler.core.request import Request
from profiler.core.settings import GRAPH_SETTINGS, SETTING_NAMES, SWITCHES, canonical_name
from profiler.engines.vllm.flags import split_compilation_config

Effect = Literal["none", "unknown", "takes_memory", "changes_layout", "adds_ranks"]

_SHORT_FLAGS = {"q": "quantization", "dp": "data_parallel_size", "ep": "enable_expert_parallel"}
_OPTIMIZATION_LEVELS: dict[str, dict[str, object]] = {
    "0": {"enforce_eager": True},
    "1": {"cudagraph_mode": "PIECEWISE"},
    "2": {},
    "3": {},
}
_EFFECTS: dict[Effect, str] = {
    "adds_ranks": r"data_parallel_size|prefill_context_parallel_size|pcp|nnodes",
    "changes_layout": (
        r"enable_expert_parallel|decode_context_parallel_size|dcp"
        r"|cpu_offload_gb|offload_\w+|disable_hybrid_kv_cache_manager|disable_sliding_window"
        r"|kv_cache_dtype_skip_layers|mamba_\w+|runner|task|convert|rope_scaling|config"
    ),
    "takes_memory": (r"speculative_\w+|num_speculative_tokens|\w*loras?(_\w+)?"),
    "none": (
        r"host|port|uds|api_key|hf_token|seed|served_model_name|download_dir|swap_space|ssl_\w+"
        r"|tokenizer\w*|chat_template\w*|\w*_parser\w*|enable_auto_tool_choice|response_role"
        r"|\w*_log(_\w+)?|log_\w+|allow\w+|root_path|generation_config|override_generation_config"
        r"|config_format|code_revision|scheduling_policy|api_server_count|otlp_traces_endpoint"
        r"|enable_prompt_tokens_details|distributed_executor_backend|worker_extension_cls"
        r"|async_scheduling|performance_mode"  # these two are modelled
    ),
}
_MODELLED_FLAGS = ("async_scheduling", "performance_mode")
_NEUTRAL_VALUES = {
    **dict.fromkeys(("data_parallel_size", "nnodes", "dcp", "pcp"), "1"),
    **dict.fromkeys(("decode_context_parallel_size", "prefill_context_parallel_size"), "1"),
    "cpu_offload_gb": "0",
    "task": "generate",
    "runner": "generate",
}
_HARMLESS_VARIABLE = (
    r"VLLM_(\w*(USAGE|LOGGING|TIMEOUT|MULTIPROC|_ROOT|_DIR|_PATH)\w*|HOST_IP|PORT|API_KEY|CPU_\w+"
    r"|SERVER_DEV_MODE|DO_NOT_TRACK|USE_MODELSCOPE"
    # These are modelled.
    r"|USE_V1|USE_V2_MODEL_RUNNER|USE_FLASHINFER_SAMPLER|ALLOW_LONG_MAX_MODEL_LEN"
    r"|MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS)"
)
_LAYOUT_VARIABLES = ("VLLM_MLA_DISABLE", "VLLM_PP_LAYER_PARTITION")
_SHELL_OPERATOR = re.compile(r"\d?[|&;>]")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")


@dataclass
class ServeLine:
    model: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    extra_args: list[str] = field(default_factory=list)


def effect_of(name: str) -> Effect:
    return next(
        (effect for effect, names in _EFFECTS.items() if re.fullmatch(names, name)), "unknown"
    )


def flags_with_effect(args: Sequence[str]) -> Iterator[tuple[str, Effect]]:
    for flag, values in _flags(args):
        name = _name(flag.partition(".")[0])
        is_off = name.startswith("no_") and effect_of(name[3:]) != "unknown"
        if flag and not is_off and values != [_NEUTRAL_VALUES.get(name)]:
            yield flag.partition(".")[0], effect_of(name)


def bearing_on_memory(args: Sequence[str]) -> tuple[str, ...]:
    """`args` without the port, the key and the like."""
    return tuple(
        word
        for flag, values in _flags(args)
        if effect_of(name := _name(flag.partition(".")[0])) != "none" or name in _MODELLED_FLAGS
        for word in (flag, *values)
        if word
    )


def effects_in(request: Request) -> dict[str, Effect]:
    """By flag and variable, what it does to memory beyond what is modelled."""
    return dict([*flags_with_effect(request.extra_args), *_variables_with_effect(request.env)])


def _variables_with_effect(env: Mapping[str, str]) -> Iterator[tuple[str, Effect]]:
    for name, value in env.items():
        if name in _LAYOUT_VARIABLES:
            yield name, "none" if value in ("", "0") else "changes_layout"
        elif name.startswith("VLLM_") and not re.fullmatch(_HARMLESS_VARIABLE, name):
            yield name, "unknown"


def values_of(args: Sequence[str], name: str) -> list[str] | None:
    """The words after a flag; None if it is absent."""
    return next((values for flag, values in _flags(args) if flag and _name(flag) == name), None)


def parse_serve_line(words: Sequence[str]) -> ServeLine:
    """Take a model and flags, with or without `NAME=value vllm serve` before them."""
    line = ServeLine()
    words = _without_the_program(_as_words(words), line)
    compilation, words = split_compilation_config(words)
    line.settings |= {name: compilation.pop(name) for name in GRAPH_SETTINGS if name in compilation}
    if compilation:
        line.extra_args += ["--compilation-config", json.dumps(compilation)]
    for flag, values in _flags(words):
        loose = _take_flag(flag, values, line) if flag else values
        if loose and (line.model or len(loose) > 1):
            raise InputError(
                f"Unexpected '{loose[-1]}'. Give one model, and flags as in vllm serve."
            )
        line.model = loose[0] if loose else line.model
    return line


def _as_words(words: Sequence[str]) -> list[str]:
    split = []
    for word in words:
        if re.search(r"vllm(\s+serve\s|\.entrypoints\S+\s)", word):  # the whole line, in quotes
            try:
                split += shlex.split(re.sub(r"\\\r?\n", " ", word))
            except ValueError as error:
                raise InputError(f"Cannot read the vllm serve line: {error}.") from error
        else:
            split.append(word)
    command = takewhile(lambda word: not _SHELL_OPERATOR.match(word), split)
    return [word for word in command if word.strip()]


def _without_the_program(words: list[str], line: ServeLine) -> list[str]:
    for position, word in enumerate(words):
        is_serve = word == "serve" and position and words[position - 1].endswith("vllm")
        if is_serve or word.startswith("vllm.entrypoints."):
            line.env |= dict(
                each.split("=", 1) for each in words[:position] if _ASSIGNMENT.match(each)
            )
            return words[position + 1 :]
    return words


def _flags(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with the words after it. Words before any flag come under the empty one."""
    grouped: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        if level := re.fullmatch(r"-O=?(\d)", word):
            grouped.append(("-O", [level[1]]))
        elif re.match(r"--?[A-Za-z]", word):
            flag, equals, value = word.partition("=")
            grouped.append((flag, [value] if equals else []))
        else:
            grouped[-1][1].append(word)
    return grouped


def _name(flag: str) -> str:
    name = canonical_name(flag)
    if flag.startswith("--") and name not in SETTING_NAMES and effect_of(name) == "unknown":
        # vLLM takes any unambiguous start of a flag, such as --tensor-parallel.
        longer = [known for known in SETTING_NAMES if known.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    return _SHORT_FLAGS.get(name, name)


def _take_flag(flag: str, values: list[str], line: ServeLine) -> list[str]:
    """Return the words that were not the flag's own."""
    name = _name(flag)
    if name.removeprefix("no_") in SWITCHES:
        stated = values[:1] if values[:1] and values[0].lower() in ("true", "false") else []
        line.settings[name.removeprefix("no_")] = (
            stated[0] if stated else not name.startswith("no_")
        )
        return values[len(stated) :]
    if name in ("o", "optimization_level") and values and values[0] in _OPTIMIZATION_LEVELS:
        line.settings = _OPTIMIZATION_LEVELS[values[0]] | line.settings
        return values[1:]
    if name != "model" and name not in SETTING_NAMES:
        _refuse_a_typo(flag, name)
        # A switch has no value, so a word after it is the model.
        is_switch = name.startswith(("enable_", "disable_", "no_")) or name == "async_scheduling"
        own = [each for each in values if not is_switch or each.lower() in ("true", "false")]
        line.extra_args += [flag, *own]
        return values[len(own) :]
    if not values:
        raise InputError(f"{flag} needs a value.")
    if name == "model":
        return values
    if name == "cudagraph_capture_sizes":
        line.settings[name] = [size for value in values for size in value.split(",") if size]
        return []
    line.settings[name] = _json(flag, values[0]) if name == "hf_overrides" else values[0]
    return values[1:]


def _refuse_a_typo(flag: str, name: str) -> None:
    """A misspelt setting must not pass for a flag that we merely do not model."""
    from difflib import get_close_matches

    if effect_of(name) == "unknown" and get_close_matches(name, SETTING_NAMES, 1, 0.88):
        spelled = (f"--{each.replace('_', '-')}" for each in SETTING_NAMES)
        raise InputError(f"Unknown flag {flag}. {did_you_mean(flag, spelled)}")


def _json(flag: str, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag} needs a JSON object: {error}.") from error

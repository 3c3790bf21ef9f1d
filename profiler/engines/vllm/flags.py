"""Settings as the flags of a given release of `vllm serve`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from profiler.core.errors import InputError
from profiler.core.settings import AUTO_FIT, GRAPH_SETTINGS, Settings
from profiler.engines.vllm.arguments import SETTING_ROWS
from profiler.engines.vllm.releases import Traits, first_release_with, traits_of

_COMPILATION_FLAGS = ("--compilation-config", "--compilation_config", "-cc")


def serve_flags(
    settings: Settings, extra_args: Sequence[str], version: str | None
) -> tuple[str, ...]:
    traits = traits_of(version)
    given = settings.given()
    if lack := missing_from_release(settings.given(), version):
        raise InputError(f"{lack} Remove the setting, or leave that version out with `exclude`.")

    compilation, other_args = split_compilation_config(extra_args)
    if clash := next((name for name in GRAPH_SETTINGS if name in compilation), None):
        raise InputError(f"Move {clash} from --compilation-config in extra_args to `settings`.")
    mode_options = _graph_mode_options(settings.cudagraph_mode, traits, version)
    if mode_options is None:
        given["enforce_eager"] = True
    compilation |= (mode_options or {}) | _capture_size_options(settings, traits)

    flags = [
        word
        for name, value in given.items()
        if name not in GRAPH_SETTINGS
        for word in _flag(name, value, traits)
    ]
    if compilation:
        flags += ["--compilation-config", _compact(compilation)]
    return (*flags, *other_args)


def missing_from_release(settings: Mapping[str, object], version: str | None) -> str | None:
    """A sentence on the first setting that came after this release."""
    needs = {name: SETTING_ROWS[name].needs for name in settings}
    if settings.get("max_model_len") == AUTO_FIT:
        needs["max_model_len auto"] = "has_auto_fit"
    for name, trait in needs.items():
        if trait and not getattr(traits_of(version), trait):
            return f"vLLM {version} has no {name}: it needs {first_release_with(trait)} or later."
    return None


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _flag(name: str, value: object, traits: Traits) -> list[str]:
    flag = name.replace("_", "-")
    if value is True:
        return [f"--{flag}"]
    if value is False:
        if name == "enable_chunked_prefill" and not traits.negates_chunked_prefill:
            return [f"--{flag}=False"]
        return [] if SETTING_ROWS[name].neutral is False else [f"--no-{flag}"]
    return [f"--{flag}", _compact(value) if isinstance(value, dict) else str(value)]


def _graph_mode_options(
    mode: str | None, traits: Traits, version: str | None
) -> dict[str, Any] | None:
    if mode is None:
        return {}
    if traits.has_graph_mode_key:
        return {"cudagraph_mode": mode}
    options = dict(traits.graph_mode_options)
    if mode not in options:
        raise InputError(
            f"vLLM {version} has no cudagraph_mode {mode}; it has {', '.join(options)}. "
            "Use one of those or enforce_eager, or leave that version out with `exclude`."
        )
    return options[mode]


def _capture_size_options(settings: Settings, traits: Traits) -> dict[str, Any]:
    largest = settings.max_cudagraph_capture_size
    sizes = settings.cudagraph_capture_sizes
    if largest is not None and sizes is None:
        if traits.has_max_capture_size_key:
            return {"max_cudagraph_capture_size": largest}
        sizes = (1, 2, 4, *range(8, largest + 1, 8))
    if sizes is None:
        return {}
    kept = [size for size in sizes if largest is None or size <= largest]
    if not kept:
        raise InputError(
            f"No capture size in {list(sizes)} is within max_cudagraph_capture_size {largest}. "
            "Give only one of the two settings."
        )
    return {"cudagraph_capture_sizes": kept}


def split_compilation_config(args: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Take the user's compilation config out of `args`: vLLM would keep only one of two."""
    config: dict[str, Any] = {}
    others: list[str] = []
    remaining = iter(args)
    for arg in remaining:
        name, equals, value = arg.partition("=")
        flag, _, key_path = name.partition(".")
        if flag not in _COMPILATION_FLAGS:
            others.append(arg)
            continue
        text = value if equals else next(remaining, "")
        try:
            parsed = json.loads(text)
        except ValueError:
            parsed = text
        if key_path:
            *parents, key = key_path.replace("-", "_").split(".")
            section = config
            for parent in parents:
                section = section.setdefault(parent, {})
            section[key] = parsed
        elif isinstance(parsed, dict):
            config |= parsed
        else:
            raise InputError(f"{flag} in extra_args needs a JSON object, got {text!r}.")
    return config, others

"""Settings as the flags of `vllm serve`, and its flags read back into settings."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from profiler.core.errors import InputError, did_you_mean
from profiler.core.settings import (
    AUTO_FIT,
    FORMER_FLAGS,
    GRAPH_SETTINGS,
    SETTING_NAMES,
    SWITCHES,
    Settings,
    canonical_name,
)
from profiler.core.typography import why_mistyped, with_plain_dashes, with_plain_quotes
from profiler.core.units import advice_on_split_number, split_number_in
from profiler.engines.base import CommandLine
from profiler.engines.vllm.arguments import (
    IGNORED,
    MODELLED,
    REFUSED,
    SETTING_ROWS,
    UNCERTAIN,
    Argument,
    argument_named,
    long_name,
    serve_arguments,
    variable_named,
)
from profiler.engines.vllm.releases import Traits, first_release_with, traits_of

_COMPILATION_FLAGS = ("--compilation-config", "--compilation_config", "-cc")
_OPTIMIZATION_LEVELS: dict[str, dict[str, object]] = {
    "0": {"enforce_eager": True},
    "1": {"cudagraph_mode": "PIECEWISE"},
    "2": {},
    "3": {},
}
_SHELL_OPERATOR = re.compile(r"\d?[|&;>]")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_LOOPBACK = "kvscope serves plain HTTP on a free loopback port"
_OWNED_FLAGS = {
    "host": _LOOPBACK,
    "port": _LOOPBACK,
    "uds": _LOOPBACK,
    "grpc": _LOOPBACK,
    "model": "the scenario's `model` names the model",
    "served_model_name": "kvscope names the model for its own requests",
    "worker_extension_cls": "kvscope loads its memory probe that way",
    "config": "its contents would be missing from the record; move them into this file",
}
_FORMER_NAMES = {"cuda_graph_sizes": "cudagraph_capture_sizes"}


def serve_flags(
    settings: Settings, extra_args: Sequence[str], version: str | None
) -> tuple[str, ...]:
    traits = traits_of(version)
    others = settings.others
    given = {name: value for name, value in settings.given().items() if name not in others}
    if lack := missing_from_release(given, version):
        raise InputError(f"{lack} Remove the setting, or leave that version out with `exclude`.")

    compilation, other_args = split_compilation_config(extra_args)
    if clash := next((name for name in GRAPH_SETTINGS if name in compilation), None):
        raise InputError(f"Move {clash} from --compilation-config in extra_args to `settings`.")
    compilation = others.pop("compilation_config", {}) | compilation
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
    return (*flags, *flags_of(others), *other_args)


def flags_of(others: Mapping[str, Any]) -> list[str]:
    """The flags for the settings that are not fields of `Settings`."""
    types = serve_arguments().types if others else {}
    words: list[str] = []
    for name, value in others.items():
        flag, form = flag_of(name), types[name].form if name in types else ""
        if value is True:
            words.append(flag)
        elif value is False:
            row = argument_named(name)
            words += (
                [] if form == "bare" or (row and row.neutral is False) else [f"--no-{flag[2:]}"]
            )
        elif form == "words":
            words += [flag, *map(str, value)]
        else:
            for each in value if form == "repeated" else [value]:
                text = each if isinstance(each, str) else _compact(each)
                words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return words


def missing_from_release(settings: Mapping[str, object], version: str | None) -> str | None:
    """A sentence on the first setting that came after this release."""
    needs = {name: SETTING_ROWS[name].needs for name in settings if name in SETTING_ROWS}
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


def unmodelled(
    settings: Settings, args: Sequence[str], env: Mapping[str, str]
) -> dict[str, Argument | None]:
    """The flags and variables that change memory in a way that the model does not know.

    Each has its row, or None if it may or may not change memory.
    """
    args = [*flags_of(settings.others), *args]
    found = [*_rows_of_settings(settings), *_rows_of_flags(args), *_rows_of_variables(env)]
    return {
        name: row if row and row.support is not UNCERTAIN else None
        for name, row in found
        if not row or row.support not in (MODELLED, IGNORED)
    }


def _rows_of_settings(settings: Settings) -> Iterator[tuple[str, Argument]]:
    for name, row in SETTING_ROWS.items():
        if row.support is not MODELLED and getattr(settings, name) not in (None, row.neutral):
            yield flag_of(name), row


def _rows_of_flags(args: Sequence[str]) -> Iterator[tuple[str, Argument | None]]:
    for dotted, values in _flags(args)[1:]:
        flag = dotted.partition(".")[0]
        name = _name(flag)
        row = argument_named(name)
        is_off = name.startswith("no_") and _asks_for_nothing_when_off(name[3:])
        is_neutral = row and row.neutral is not None and values == [str(row.neutral)]
        known = serve_arguments().types.get(name) if flag == dotted else None
        is_default = known and known.default and (values or ["true"]) == [known.default]
        if not (is_off or is_neutral or is_default):
            yield flag, row


def _asks_for_nothing_when_off(name: str) -> bool:
    row, known = argument_named(name), serve_arguments().types.get(name)
    may_be_on = not (known and known.default == "false")
    return row is not None and not (row.support is UNCERTAIN and may_be_on)


def _rows_of_variables(env: Mapping[str, str]) -> Iterator[tuple[str, Argument | None]]:
    for name, value in env.items():
        if name.startswith("VLLM_"):
            row = variable_named(name)
            if not (row and row.support is REFUSED and value in ("", "0")):
                yield name, row


def bearing_on_memory(args: Sequence[str]) -> tuple[str, ...]:
    """`args` without the port, the key and the like."""
    return tuple(
        word
        for flag, values in _flags(args)
        if not (row := flag and argument_named(_name(flag.partition(".")[0])))
        or row.support is not IGNORED
        for word in (flag, *values)
        if word
    )


def without_flags(args: Sequence[str], names: Collection[str]) -> tuple[str, ...]:
    kept = (each for each in _flags(args) if _name(each[0].partition(".")[0]) not in names)
    return tuple(word for flag, values in kept for word in (flag, *values) if word)


def values_of(args: Sequence[str], name: str) -> list[str] | None:
    """The words after a flag; None if it is absent."""
    flags = _flags(args)[1:]
    has_short_flags = any(not flag.startswith("--") for flag, _ in flags)
    row = serve_arguments().types.get(name) if has_short_flags else None
    names = (name, row and row.short)
    return next((values for flag, values in flags if _name(flag) in names), None)


def given_arguments(args: Sequence[str]) -> Iterator[tuple[list[str], object]]:
    """Each flag's name with its dotted keys, and its value: a switch, a word or several words."""
    for dotted, values in _flags(args)[1:]:
        flag, *keys = dotted.split(".")
        name = _name(flag)
        path = [name.removeprefix("no_"), *(key.replace("-", "_") for key in keys)]
        yield path, values[0] if len(values) == 1 else values or not name.startswith("no_")


def parse_serve_line(words: Sequence[str]) -> CommandLine:
    """Take a model and flags, with or without `NAME=value vllm serve` before them."""
    line = CommandLine()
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
    if not line.model:
        _find_the_model_among_flags(line)
    return line


def _find_the_model_among_flags(line: CommandLine) -> None:
    """It may follow a flag's value. After a flag that takes several, only a slash shows it."""
    position = 0
    for flag, values in _flags(line.extra_args)[1:]:
        position = line.extra_args.index(flag, position) + len(values)
        known = serve_arguments().types.get(_name(flag.partition(".")[0]))
        takes_one = known is not None and known.form != "words"
        if len(values) > 1 and (takes_one or re.fullmatch(r"[\w.~-]*(/[\w.-]*)+", values[-1])):
            line.model = line.extra_args.pop(position)
            return


def _as_words(words: Sequence[str]) -> list[str]:
    split = []
    for word in words:
        if re.search(r"vllm(\s+serve\s|\.entrypoints\S+\s)", word):  # the whole line, in quotes
            try:
                split += shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", with_plain_quotes(word)))
            except ValueError as error:
                raise InputError(f"Cannot read the vllm serve line: {error}.") from error
        else:
            split.append(word)
    command = takewhile(lambda word: not _SHELL_OPERATOR.match(word), split)
    plain = [with_plain_dashes(word) for word in command if word.strip()]
    if reason := next(filter(None, map(why_mistyped, plain)), None):
        raise InputError(reason)
    return plain


def _without_the_program(words: list[str], line: CommandLine) -> list[str]:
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
    if name.startswith("disable_") and (opposite := f"en{name[3:]}") in SWITCHES:
        return f"no_{opposite}"
    if flag.startswith("--") and not argument_named(name):
        # vLLM takes any unambiguous start of a flag, such as --tensor-parallel.
        longer = [known for known in SETTING_NAMES if known.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    return long_name(name)


def _take_flag(flag: str, values: list[str], line: CommandLine) -> list[str]:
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
        known = serve_arguments().types.get(name)
        is_switch = name.startswith(("enable_", "disable_", "no_")) or (
            known and known.kind == "switch"
        )
        own = [each for each in values if not is_switch or each.lower() in ("true", "false")]
        line.extra_args += [flag, *own]
        return values[len(own) :]
    if not values:
        raise InputError(f"{flag} needs a value.")
    if name == "model":
        return values
    if name == "cudagraph_capture_sizes":
        own = values[:1] + list(takewhile(re.compile(r"[\d,]+[kK]?").fullmatch, values[1:]))
        if number := split_number_in([value.strip(",") for value in own]):
            raise InputError(f"{flag}: {advice_on_split_number(number)}")
        line.settings[name] = [size for value in own for size in value.split(",") if size]
        return values[len(own) :]
    line.settings[name] = _json(flag, values[0]) if name == "hf_overrides" else values[0]
    return values[1:]


def _refuse_a_typo(flag: str, name: str) -> None:
    """A misspelt setting must not pass for a flag that we merely do not model."""
    from difflib import get_close_matches

    if not argument_named(name) and get_close_matches(name, SETTING_NAMES, 1, 0.88):
        spelled = map(flag_of, SETTING_NAMES)
        raise InputError(f"Unknown flag {flag}. {did_you_mean(flag, spelled)}")


def _json(flag: str, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag} needs a JSON object: {error}.") from error


def why_not_an_extra_arg(word: str) -> str | None:
    match = re.match(r"--?[A-Za-z][\w-]*", word)
    if not match:
        return None
    flag = match[0]
    name = canonical_name(flag).removeprefix("no_")
    name = long_name(_FORMER_NAMES.get(name, name))
    if flag.startswith("--") and name not in SETTING_NAMES and name not in _OWNED_FLAGS:
        # vLLM takes any unambiguous start of a flag, such as --tensor-parallel.
        longer = [known for known in (*SETTING_NAMES, *_OWNED_FLAGS) if known.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    if name in SETTING_NAMES and name not in FORMER_FLAGS:
        return f"{flag} is a setting. Write it under `settings` or `sweep`, as `{name}`."
    if reason := _LOOPBACK if name.startswith("ssl_") else _OWNED_FLAGS.get(name):
        return f"{flag} is not allowed: {reason}."
    return None


def settings_among(args: Sequence[str]) -> set[str]:
    """The names of the settings that these flags give."""
    types = serve_arguments().types
    by_short = {each.short: name for name, each in types.items() if each.short}
    by_short["o"] = "optimization_level"
    names = set()
    for flag, _ in _flags(args)[1:]:
        name = _name(flag.partition(".")[0]).removeprefix("no_")
        opposite = f"en{name[3:]}" if name.startswith("disable_") else f"dis{name[2:]}"
        names.add(
            by_short.get(name) or (opposite if name not in types and opposite in types else name)
        )
    return names

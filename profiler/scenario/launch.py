"""The keys that say how the server is launched: `engine`, `env` and `extra_args`.

Arguments and variables may hold secrets, so messages name them and never show their values.
"""

import re
import shlex
from pathlib import Path

from profiler.core.settings import canonical_name
from profiler.core.spec import EngineSpec
from profiler.scenario.checker import Checker, shorten
from profiler.scenario.keys import SETTINGS
from profiler.scenario.models import beside
from profiler.scenario.tree import Entries, Items, Node, Scalar, is_null, items_of

_LOOPBACK = "kvscope serves plain HTTP on a free loopback port"
_OWNED_FLAGS = {
    "host": _LOOPBACK,
    "port": _LOOPBACK,
    "uds": _LOOPBACK,
    "model": "the scenario's `model` names the model",
    "served_model_name": "kvscope names the model for its own requests",
    "worker_extension_cls": "kvscope loads its memory probe that way",
    "config": "its contents would be missing from the record; move them into this file",
}
_OTHER_SPELLINGS = {"q": "quantization", "cuda_graph_sizes": "cudagraph_capture_sizes"}
_IMAGE_NAME = re.compile(r"[A-Za-z0-9](?:[\w.:/@-]|\{version\})*")
_VARIABLE_NAME = re.compile(r"[A-Za-z_][\w.-]*")


def read_engine(node: Node | None, base: Path, check: Checker) -> EngineSpec:
    if node is None or is_null(node):
        return EngineSpec()
    if not isinstance(node, Entries):
        return EngineSpec(name=_read_engine_name(node, check))
    entries = check.known_entries(node, "engine", EngineSpec.model_fields)
    given = {name: entry.value for name, entry in entries.items() if not is_null(entry.value)}
    name = _read_engine_name(given.get("name"), check)
    version = command = image = runtime = None
    if "version" in given:
        version = check.field(EngineSpec, "version", given["version"], "engine.version")
    if "command" in given:
        command = _read_command(given["command"], base, check)
    if "image" in given:
        image = _read_image(given["image"], name, base, check)
    if "runtime" in given:
        runtime = check.field(EngineSpec, "runtime", given["runtime"], "engine.runtime")
        if "image" not in given:
            check.fault(given["runtime"].line, "engine.runtime: give the `image` for it to run.")
    return EngineSpec(name=name, version=version, command=command, image=image, runtime=runtime)


def _read_image(node: Node, engine: str, base: Path, check: Checker) -> str | None:
    text = check.text(node, "engine.image")
    if text is None:
        return None
    if engine == "transformers":
        check.fault(node.line, "engine.image: only vllm and tgi run in a container. Remove it.")
    elif text.endswith(".sif") and "://" not in text:
        return str(beside(base, text))
    elif not _IMAGE_NAME.fullmatch(text):
        check.fault(node.line, "engine.image: expected NAME:TAG, or the path of a .sif file.")
    return text


def _read_engine_name(node: Node | None, check: Checker) -> str:
    name = None if node is None else check.field(EngineSpec, "name", node, "engine")
    return name or EngineSpec().name


def _read_command(node: Node, base: Path, check: Checker) -> tuple[str, ...] | None:
    label = "engine.command"
    texts = [check.text(item, label) for item in items_of(node)]
    if None in texts:
        return None
    words = [text for text in texts if text is not None]
    if isinstance(node, Scalar) and node.text.strip():
        words = _split(node.text, node.line, label, check)
        if not words:
            return None
    if not words or not words[0].strip():
        check.fault(node.line, f"{label}: is empty. Write it as in `[vllm, serve]`.")
        return None
    program, *arguments = words
    if re.match(r"\w+=", program):
        check.fault(node.line, f"{label}: no shell runs it, so set variables under `env`.")
    # A bare name is looked up on PATH, as in a shell.
    return (str(beside(base, program)) if "/" in program else program, *arguments)


def _split(text: str, line: int | None, label: str, check: Checker) -> list[str]:
    # YAML may already have folded a pasted backslash and line break into "\ ".
    joined = re.sub(r"\\\n|(?<=\s)\\ ", " ", text)
    try:
        return shlex.split(joined)
    except ValueError as error:
        check.fault(line, f"{label}: cannot split it into words: {str(error).lower()}.")
        return []


def read_env(node: Node | None, check: Checker) -> dict[str, str]:
    env = {}
    for name, entry in check.entries(node, "env").items():
        value = entry.value
        if not _VARIABLE_NAME.fullmatch(name):
            check.fault(entry.line, "env: not a variable's name. Write each as `NAME: value`.")
        elif isinstance(value, Scalar) and is_null(value) and not value.text:
            # Not named: after a comma in braces, the "name" is the rest of a value.
            check.fault(
                entry.line,
                'env: a variable has no value. Write "" for an empty one, '
                "and put a value that holds # & or a comma in quotes.",
            )
        elif (text := check.text(value, f"env.{shorten(name)}")) is not None:
            env[name] = text
    return env


def read_extra_args(node: Node | None, check: Checker) -> tuple[str, ...]:
    if node is None or is_null(node):
        return ()
    arguments: list[str] = []
    for item in items_of(node):
        text = check.text(item, "extra_args")
        if text is None:
            continue
        if isinstance(node, Items):
            words = _words_of_item(text, item.line, check)
        else:
            words = _split(text, item.line, "extra_args", check)
        if words and not arguments and not words[0].startswith("-"):
            check.fault(item.line, "extra_args: must start with a flag, as in `--seed 1`.")
        for word in words:
            if objection := _objection_to(word):
                check.fault(item.line, f"extra_args: {objection}")
        arguments += words
    return tuple(arguments)


def _words_of_item(text: str, line: int | None, check: Checker) -> list[str]:
    """A list item is one word, except that `--seed 1` is plainly two."""
    flag_and_value = re.fullmatch(r"(--?[A-Za-z][\w.+-]*)\s+(.*)", text, re.DOTALL)
    if not flag_and_value:
        return [text]
    if flag_and_value[2].startswith(("{", "[")):  # splitting JSON would strip its quotes
        return list(flag_and_value.groups())
    return _split(text, line, "extra_args", check)


def _objection_to(word: str) -> str | None:
    match = re.match(r"--?[A-Za-z][\w-]*", word)
    if not match:
        return None
    flag = match[0]
    name = canonical_name(flag).removeprefix("no_")
    name = _OTHER_SPELLINGS.get(name, name)
    if flag.startswith("--") and name not in SETTINGS and name not in _OWNED_FLAGS:
        # vLLM takes any unambiguous start of a flag, such as --tensor-parallel.
        longer = [known for known in (*SETTINGS, *_OWNED_FLAGS) if known.startswith(name)]
        name = longer[0] if len(longer) == 1 else name
    if name in SETTINGS:
        return f"{flag} is a setting. Write it under `settings` or `sweep`, as `{name}`."
    if reason := _LOOPBACK if name.startswith("ssl_") else _OWNED_FLAGS.get(name):
        return f"{flag} is not allowed: {reason}."
    return None

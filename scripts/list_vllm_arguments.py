"""Writes the table of the arguments of `vllm serve`: their names and types, and nothing else.

Run it with the Python of the newest vLLM release, whose real parser it reads:

    PYTHON scripts/list_vllm_arguments.py OUT.csv [OLDER...]

Each OLDER is an unpacked wheel of an earlier release, in a folder named after its version. Those
cannot be imported here, so their source gives the names that the newest release no longer has.
"""

import argparse
import ast
import csv
import dataclasses
import json
import re
import sys
import types
import typing
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

from packaging.version import Version

COLUMNS = ("name", "kind", "form", "default", "short", "release", "choices")
Row = dict[str, str]

_KINDS: dict[object, str] = {bool: "switch", int: "integer", float: "number", str: "text"}
_NOT_ARGUMENTS = ("help", "model", "model_tag")
_PARSER_SOURCES = (
    "engine/arg_utils.py",
    "entrypoints/cli/serve.py",
    "entrypoints/common/cli_args.py",
    "entrypoints/openai/cli_args.py",
)
_CLASS_OF_JSON = {
    "speculative_config": "SpeculativeConfig",
    "diffusion_config": "DiffusionConfig",
    "watermark_config": "WatermarkConfig",
}
"""The parser takes these as plain JSON, and the engine makes the class of them."""
_INTERNAL_KEY = re.compile(r"^_|(model|parallel)_config$")
"""The engine fills in these itself, such as the drafter's target_model_config."""


def alternatives(hint: Any) -> list[Any]:
    """The members of a union, without None and annotations."""
    origin = typing.get_origin(hint)
    if origin is typing.Annotated:
        return alternatives(typing.get_args(hint)[0])
    if origin in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(hint) for each in alternatives(member)]
    return [] if hint is type(None) else [hint]


def type_of(hint: Any) -> Row:
    members = alternatives(hint)
    origins = {typing.get_origin(each) or each for each in members}
    choices = {
        choice
        for each in members
        if typing.get_origin(each) is typing.Literal
        for choice in typing.get_args(each)
        if choice is not None
    }
    kinds = {*map(type, choices), *(origins - {typing.Literal})}
    if len(kinds) > 1:
        return {"kind": "json"}
    if choices:
        form = "open" if len(origins) > 1 else ""
        return {"kind": _KINDS[kinds.pop()], "form": form, "choices": joined(choices)}
    (origin,) = origins
    is_object = origin is dict or dataclasses.is_dataclass(origin)
    return {"kind": "object" if is_object else _KINDS.get(origin, "json")}


def joined(choices: Any) -> str:
    return " ".join(map(str, sorted(each for each in choices if each is not None)))


def class_in(hint: Any) -> Any:
    members = alternatives(hint)
    return members[0] if len(members) == 1 and dataclasses.is_dataclass(members[0]) else None


def keys_of(name: str, config: Any, classes: dict[str, str]) -> Iterator[Row]:
    """The keys of a nested argument. `classes` collects the name of each one's class."""
    classes[name] = config.__name__
    for field in dataclasses.fields(config):
        if field.init and not _INTERNAL_KEY.search(field.name):
            yield {"name": f"{name}.{field.name}", **type_of(field.type)}
            if inner := class_in(field.type):
                yield from keys_of(f"{name}.{field.name}", inner, classes)


def row_of(action: argparse.Action, hint: Any) -> Row:
    flags = action.option_strings
    row = {"name": flags[0].removeprefix("--").replace("-", "_")}
    row["short"] = next((flag[1:] for flag in flags if not flag.startswith("--")), "")
    if action.nargs == 0:
        is_negatable = isinstance(action, argparse.BooleanOptionalAction)
        row |= {"kind": "switch", "form": "" if is_negatable else "bare"}
    elif action.nargs in ("+", "*") or isinstance(action, argparse._AppendAction):
        items = [item for each in alternatives(hint) for item in typing.get_args(each)[:1]]
        row["kind"] = "integer" if items == [int] else "text"
        row["form"] = "words" if action.nargs else "repeated"
    elif action.type is json.loads:
        row["kind"] = "json"
    else:
        row |= type_of(hint)
        row["kind"] = _KINDS.get(action.type, row["kind"])
        if row["kind"] == "json" and "dict" not in str(hint):
            row["kind"] = "text"  # the name of a class or of an enum's member
        if action.nargs == "?":
            row["form"] = "optional"
        elif "choices" in row and not action.choices:
            row["form"] = "open"
    return with_values(row, action)


def with_values(row: Row, action: argparse.Action) -> Row:
    """Add the choices and the default."""
    if isinstance(action.default, IntEnum):
        row["choices"] = joined(map(int, type(action.default)))
    if action.choices:
        row["choices"] = joined(action.choices)
    if row["name"] == "mm_processor_device":  # a build for a GPU has more choices
        row["form"] = "open"
    is_plain = row["kind"] != "text" or "choices" in row  # one text's default is random
    default = action.default
    if default is None or (is_plain and type(default) in _KINDS and default != argparse.SUPPRESS):
        row["default"] = json.dumps(default).strip('"')
    return row


def rows_of_parser(classes: dict[str, str]) -> Iterator[Row]:
    import vllm.config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.cli_args import FrontendArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    hints = {
        field.name: field.type
        for owner in (vllm.config.VllmConfig, FrontendArgs, AsyncEngineArgs)
        for field in dataclasses.fields(owner)
    }
    hints |= {name: getattr(vllm.config, config) for name, config in _CLASS_OF_JSON.items()}
    for action in parser._actions:
        if action.dest not in _NOT_ARGUMENTS:
            hint = hints.get(action.dest, str)
            row = row_of(action, hint)
            yield row
            if config := class_in(hint):
                yield from keys_of(row["name"], config, classes)


def annotations_in(paths: list[Path]) -> dict[str, dict[str, str]]:
    """The annotated fields of each class, as source text."""
    return {
        node.name: {
            ast.unparse(field.target): ast.unparse(field.annotation)
            for field in node.body
            if isinstance(field, ast.AnnAssign)
        }
        for path in paths
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    }


def older_row(name: str, annotation: str, options: str = "") -> Row:
    """Source text shows how a flag is written. Its value is left for vLLM to check."""
    if "store_true" in options or (name.startswith("disable_") and "action=" in options):
        return {"name": name, "kind": "switch", "form": "bare"}
    if re.fullmatch(r"(Optional\[)?bool(\]| \| None)?", annotation):
        return {"name": name, "kind": "switch"}
    if "nargs" in options or re.match(r"(Optional\[)?(list|List|tuple|Tuple)\[", annotation):
        return {"name": name, "kind": "text", "form": "words"}
    return {"name": name, "kind": "json"}


def rows_of_source(package: Path, classes: dict[str, str]) -> Iterator[Row]:
    sources = [package / each for each in _PARSER_SOURCES if (package / each).exists()]
    declared = annotations_in(sources)
    fields = {name: text for each in declared.values() for name, text in each.items()}
    for node in (node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
            options = " ".join(ast.unparse(each) for each in node.keywords if each.arg != "help")
            for flag in (each.value for each in node.args if isinstance(each, ast.Constant)):
                name = str(flag).removeprefix("--").replace("-", "_")
                if not name.startswith(("_", "no_")):
                    yield older_row(name, fields.get(name, ""), options)
    for owner in (name for name in declared if name.endswith("FrontendArgs")):
        yield from (older_row(name, text) for name, text in declared[owner].items())
    configs = annotations_in([*package.glob("config.py"), *package.glob("config/*.py")])
    for name, config in classes.items():
        for key in configs.get(config, ()):
            if not _INTERNAL_KEY.search(key):
                yield {"name": f"{name}.{key}", "kind": "json"}


def main(out: Path, older: list[Path]) -> None:
    import vllm

    classes: dict[str, str] = {}
    newest = Version(vllm.__version__).base_version
    rows = {row["name"]: row | {"release": newest} for row in rows_of_parser(classes)}
    for folder in sorted(older, key=lambda each: Version(each.name), reverse=True):
        for row in rows_of_source(folder / "vllm", classes):
            if row["name"] not in _NOT_ARGUMENTS:
                rows.setdefault(row["name"], row | {"release": folder.name})
    with out.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), [Path(each) for each in sys.argv[2:]])

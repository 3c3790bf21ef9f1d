"""`kvscope init` and `kvscope schema`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.output import say
from profiler.core.errors import InputError, did_you_mean
from profiler.core.files import write_atomically


def init(
    name: Annotated[str, typer.Argument(help="Which example to write.")] = "quickstart",
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A file or folder. [default: <name>.yaml]")
    ] = None,
    list_names: Annotated[bool, typer.Option("--list", help="List the examples.")] = False,
) -> None:
    """Write an example scenario to start from."""
    from profiler.scenario import examples

    texts = examples()
    if list_names:
        print("\n".join(texts))
        return
    name = name.removesuffix(".yaml")
    if name not in texts:
        raise InputError(f"There is no example '{name}'. {did_you_mean(name, texts)}")
    path = out or Path()
    if path.is_dir():
        path /= f"{name}.yaml"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, texts[name])
    elif path.read_bytes() != texts[name].encode():
        raise InputError(f"{path} exists and differs from the example. Give --out another name.")
    say(f"Wrote {path}. Next: kvscope run {path}")


def schema() -> None:
    """Print the JSON Schema of a scenario file, for editors."""
    from profiler.scenario import scenario_schema

    print(json.dumps(scenario_schema(), indent=2))

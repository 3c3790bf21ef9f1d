"""`kvscope init` and `kvscope schema`."""

import json
from pathlib import Path

import click

from profiler.cli.output import PATH, say
from profiler.core.errors import InputError, did_you_mean
from profiler.core.files import write_atomically


@click.command()
@click.argument("name", default="quickstart")
@click.option("--out", type=PATH, metavar="PATH", help="A file or folder. [default: <name>.yaml]")
@click.option("--list", "list_names", is_flag=True, help="List the examples.")
def init(name: str, out: Path | None, list_names: bool) -> None:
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


@click.command()
def schema() -> None:
    """Print the JSON Schema of a scenario file, for editors."""
    from profiler.scenario import scenario_schema

    print(json.dumps(scenario_schema(), indent=2))

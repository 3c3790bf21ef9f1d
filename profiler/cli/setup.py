"""`kvscope doctor`, `init` and `schema`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from profiler.cli.options import Json, argument, path_option
from profiler.cli.output import print_as_it_is, print_json, print_sections, print_text, say
from profiler.reporting.layout import Section, with_content


def doctor(as_json: Json = False) -> None:
    """Show what this machine can measure, and what is missing."""
    from profiler.api import setup

    checks = setup.doctor()
    if as_json:
        for check in checks:
            print_json(asdict(check))
        return
    table = Section(
        "This machine",
        header=["check", "status", "detail"],
        rows=[[check.name, check.status, check.detail] for check in checks],
        text_columns=frozenset({0, 1, 2}),
    )
    steps = [f"{check.name}: {check.next_step}" for check in checks if check.next_step]
    print_sections(with_content([table, Section("Next steps", lines=steps)]))


def init(
    name: Annotated[str, argument("NAME")] = "quickstart",
    out: Annotated[
        Path | None,
        path_option(metavar="PATH", help="The file or folder to write to. [default: <name>.yaml]"),
    ] = None,
    list_names: Annotated[bool, Option("--list", help="List the examples.")] = False,
) -> None:
    """Write an example scenario to start from.

    NAME is the example's name, by default quickstart.
    """
    from profiler.api import setup

    if list_names:
        print_text("\n".join(setup.example_names()))
    else:
        path = setup.init(name, out)
        say(f"Wrote {path}. Next: kvscope run {path}")


def schema() -> None:
    """Print the JSON Schema of a scenario file, for editors."""
    from profiler.api import setup

    print_as_it_is(json.dumps(setup.schema(), indent=2) + "\n")

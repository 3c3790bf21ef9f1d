"""`kvscope doctor`, `init` and `schema`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from profiler.cli.options import Env, Json, ModelOverride, argument, path_option, split_env
from profiler.cli.output import print_json, print_sections, print_text, print_unfiltered, say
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
    lacking = ", ".join(check.name for check in checks if check.next_step)
    verdict = f"These checks have a next step: {lacking}." if steps else "Nothing is missing."
    print_sections([Section(verdict), *with_content([table, Section("Next steps", lines=steps)])])


def init(
    name: Annotated[str, argument("NAME")] = "quickstart",
    out: Annotated[
        Path | None,
        path_option(metavar="PATH", help="The file or folder to write to. [default: <name>.yaml]"),
    ] = None,
    list_names: Annotated[bool, Option("--list", help="List the examples.")] = False,
    source: Annotated[
        str | None,
        Option(
            "--from", metavar="DEPLOYMENT", help="Write the scenario that measures this server."
        ),
    ] = None,
    model: ModelOverride = None,
    env: Env = None,
) -> None:
    """Write a scenario to start from: an example, or one for your own deployment.

    NAME is the example's name, by default quickstart. DEPLOYMENT is a command line in quotes, a
    Compose file, Kubernetes manifests, Helm values or a vLLM config file.
    """
    from profiler.api import setup

    if list_names:
        print_text("\n".join(setup.example_names()))
    else:
        words = [source or "", *(["--model", model] if model else [])]
        path = setup.init_from(words, split_env(env), out) if source else setup.init(name, out)
        say(f"Wrote {path}. Next: kvscope run {path}")


def schema() -> None:
    """Print the JSON Schema of a scenario file, for editors."""
    from profiler.api import setup

    print_unfiltered(json.dumps(setup.schema(), indent=2) + "\n")

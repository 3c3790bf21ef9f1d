"""`kvscope doctor`."""

from dataclasses import asdict

import click

from profiler.cli.output import json_option, print_json, terminal_width
from profiler.report.layout import Section, to_text


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Say what this machine can measure, and what is missing."""
    from profiler.capture.checks import run_checks

    checks = run_checks()
    if as_json:
        for check in checks:
            print_json(asdict(check))
        return
    section = Section(
        "This machine",
        header=["check", "status", "detail"],
        rows=[[check.name, check.status, check.detail] for check in checks],
        text_columns=frozenset({0, 1, 2}),
    )
    steps = [f"{check.name}: {check.next_step}" for check in checks if check.next_step]
    sections = [section, Section("Next steps", lines=steps)] if steps else [section]
    print(to_text(sections, terminal_width()), end="")

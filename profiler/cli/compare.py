"""`kvscope compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from profiler.cli.hints import hint_options, read_hints
from profiler.cli.output import (
    PATH,
    check_writable,
    json_option,
    print_result,
    say,
    split_pairs,
    terminal_width,
)
from profiler.core.errors import GateError, InputError, sentence
from profiler.core.files import write_atomically
from profiler.report.export import GateFormat

if TYPE_CHECKING:
    from profiler.core.thresholds import Threshold


@click.command()
@click.argument("base", type=PATH)
@click.argument("new", type=PATH, required=False)
@click.option("--max-loss", metavar="1%", help="Of KV capacity; a share or tokens. [default: 1%]")
@click.option(
    "--threshold",
    "thresholds",
    multiple=True,
    metavar="FIGURE=LIMIT",
    help="Gate another figure, as in activation=256MiB or weights=2%.",
)
@click.option("--ignore", multiple=True, metavar="KEY", help="Pair runs that differ in this.")
@click.option("--allow-missing", is_flag=True, help="Pass though NEW lacks some of BASE's runs.")
@click.option(
    "--format",
    "form",
    type=click.Choice([each.value for each in GateFormat], case_sensitive=False),
    help="[default: by --out's suffix, or table]",
)
@click.option("--out", type=PATH, metavar="FILE", help="Write to this file, and print the table.")
@hint_options
@json_option
def compare(
    base: Path,
    new: Path | None,
    max_loss: str | None,
    thresholds: tuple[str, ...],
    ignore: tuple[str, ...],
    allow_missing: bool,
    form: str | None,
    out: Path | None,
    as_json: bool,
    **hints: Any,
) -> None:
    """Say how KV capacity changed and why, and exit 1 on a regression.

    BASE and NEW are results folders or logs. DIR@0.34.0 takes one engine version from a folder,
    and a folder alone compares its last two versions.
    """
    from profiler.analysis.compare import Rules, run_gate
    from profiler.analysis.compare.asked import parse_ignored
    from profiler.report.gate import verdict_of
    from profiler.report.gate_export import render_gate
    from profiler.runner.gather import gather_sides

    if as_json and form and not out:
        raise InputError("--json and --format both print. Give one of them, or add --out FILE.")
    check_writable(out, base, new)
    rules = Rules(_thresholds(max_loss, thresholds), parse_ignored(ignore), allow_missing)
    old, now, damage = gather_sides(base, new, read_hints(**hints))
    gate = run_gate(old, now, rules, damage)

    printed = GateFormat.JSON if as_json else GateFormat.TABLE
    if out:
        written = GateFormat(form) if form else GateFormat.of_file(out) or printed
        write_atomically(out, render_gate(gate, written))
        say(f"Wrote {out}")
    elif form:
        printed = GateFormat(form)
    print_result(render_gate(gate, printed, terminal_width()))
    if printed is not GateFormat.TABLE:
        say("\n".join([*damage, verdict_of(gate)]))
    if not gate.passes:
        raise GateError


def _thresholds(max_loss: str | None, pairs: tuple[str, ...]) -> "dict[str, Threshold]":
    from profiler.core.thresholds import CAPACITY, parse_thresholds

    given = split_pairs(pairs, "--threshold takes FIGURE=LIMIT, as in activation=256MiB")
    try:
        return parse_thresholds(given | ({} if max_loss is None else {CAPACITY: max_loss}))
    except ValueError as error:
        raise InputError(sentence(str(error))) from error

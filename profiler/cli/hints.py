"""The options of `import`, `attach` and `compare` that fill the gaps in what an engine says."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from profiler.cli.output import calibration_option, split_pairs

if TYPE_CHECKING:
    from profiler.runner.subject import Hints

_Command = TypeVar("_Command", bound=Callable[..., None])

_OPTIONS = (
    click.option("--gpu", metavar="NAME", help="h100, A100-80GB, 24GiB, cpu, ..."),
    click.option("--model", metavar="MODEL", help="A Hub id, a folder or a config file."),
    click.option("--engine", type=click.Choice(["vllm", "tgi"], case_sensitive=False)),
    click.option("--engine-version", metavar="VERSION", help="If the engine does not state it."),
    click.option("--set", "pairs", multiple=True, metavar="NAME=VALUE", help="Likewise a setting."),
    calibration_option,
)


def hint_options(command: _Command) -> _Command:
    return reduce(lambda each, option: option(each), reversed(_OPTIONS), command)


def read_hints(pairs: tuple[str, ...], calibration: Path | None, **options: Any) -> "Hints":
    from profiler.runner.subject import Hints

    settings = split_pairs(pairs, "--set takes NAME=VALUE, as in max_num_seqs=128")
    return Hints.parse(settings=settings, calibration=calibration, **options)

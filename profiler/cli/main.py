"""The command line, and the one place where an error becomes a message and an exit code."""

import os
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from profiler.cli import calibrate, doctor, estimate, report, run, scenarios
from profiler.cli.output import say
from profiler.core.errors import KvscopeError, MachineError
from profiler.core.version import VERSION

INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.run)
app.command()(report.report)
app.command(context_settings={"ignore_unknown_options": True})(estimate.estimate)
app.command()(calibrate.calibrate)
app.command()(doctor.doctor)
app.command()(scenarios.init)
app.command()(scenarios.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kvscope {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Measure and predict where an LLM server's memory goes."""


def _interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    try:
        app(prog_name="kvscope")
    except KvscopeError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"error: {error}. Check free space and permissions, and try again.")
        sys.exit(MachineError.exit_code)

"""The command line, and the one place where an error becomes a message and an exit code."""

import gc
import io
import os
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from profiler.cli import bisect, cluster, estimate, importing, plan, report, run, setup
from profiler.cli.output import print_text, say
from profiler.core.errors import GateError, InputError, KvscopeError, MachineError
from profiler.core.typography import with_plain_dashes
from profiler.core.version import VERSION
from profiler.reporting.text import discard

INTERRUPTED = 130
_WITH_ENGINE_FLAGS = {"ignore_unknown_options": True}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"max_content_width": 100},
)
app.command()(run.run)
app.command("import")(importing.import_logs)
app.command()(importing.attach)
app.command()(report.report)
app.command()(report.compare)
app.command()(bisect.bisect)
app.command(context_settings=_WITH_ENGINE_FLAGS)(estimate.estimate)
app.command(context_settings=_WITH_ENGINE_FLAGS)(plan.plan)
app.command()(estimate.calibrate)
app.command()(cluster.submit)
app.command()(cluster.status)
app.command()(cluster.cancel)
app.command()(cluster.fetch)
app.command(hidden=True)(cluster.task)
app.command()(setup.doctor)
app.command()(setup.init)
app.command()(setup.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        print_text(f"kvscope {VERSION}")
        raise typer.Exit


@app.callback()
def _kvscope(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Measure and predict where an LLM server's memory goes."""


def _interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    # Imports make many objects and no garbage; collecting through them is a tenth of an estimate.
    gc.set_threshold(50_000, 100)
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed, as by `>&-`
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no ×
    code = _exit_code()
    gc.freeze()  # skips the last collection at exit
    sys.exit(code)


def _usage_message(error: typer.TyperException) -> str:
    if isinstance(error, typer.BadParameter):
        error.message = error.message.removeprefix("Value error, ")  # pydantic's own prefix
    message = io.StringIO()
    error.show(message)  # type: ignore[attr-defined]  # typer exports only the base of these
    return message.getvalue()


def _exit_code() -> int:
    # Calling the app would exit 1 on a closed pipe, and 1 means a failed gate.
    command = typer.main.get_command(app)
    words, help_flags = list(map(with_plain_dashes, sys.argv[1:])), ["-h", "--help"]
    if words and not set(words) & set(help_flags):
        help_flags.remove("-h")  # it would be found inside a flag such as -cc.cudagraph_mode
    try:
        with command.make_context("kvscope", words, help_option_names=help_flags) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as ending:
        return ending.exit_code
    except typer.TyperException as error:
        say(_usage_message(error))
        return InputError.exit_code
    except GateError as error:
        return error.exit_code
    except KvscopeError as error:
        say(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except MemoryError:
        say("error: kvscope itself ran out of memory. Give it fewer or smaller inputs.")
        return MachineError.exit_code
    except BrokenPipeError:  # while typer printed the help
        discard(sys.stdout)
    except OSError as error:
        say(f"error: {error}. Check free space and permissions, and try again.")
        return MachineError.exit_code
    return 0

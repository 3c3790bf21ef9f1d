"""The command line, and the one place where an error becomes a message and an exit code."""

import gc
import io
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from profiler.cli import (
    attach,
    calibrate,
    cluster,
    compare,
    doctor,
    estimate,
    importing,
    plan,
    report,
    run,
    scenarios,
    task,
)
from profiler.cli.output import say
from profiler.core.errors import GateError, InputError, KvscopeError, MachineError
from profiler.core.version import VERSION
from profiler.report.streams import discard

INTERRUPTED = 130


@click.group(
    commands=[
        run.run,
        importing.import_logs,
        attach.attach,
        report.report,
        compare.compare,
        estimate.estimate,
        plan.plan,
        calibrate.calibrate,
        cluster.submit,
        cluster.status,
        cluster.cancel,
        cluster.fetch,
        task.task,
        doctor.doctor,
        scenarios.init,
        scenarios.schema,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, message="kvscope %(version)s")
def kvscope() -> None:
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no ×
    code = _exit_code()
    gc.freeze()  # spares the exit a last walk through every module
    sys.exit(code)


def _exit_code() -> int:
    # Left to itself, click would exit 1 on Ctrl-C and on a closed pipe, and 1 means a failed gate.
    try:
        with kvscope.make_context("kvscope", sys.argv[1:]) as context:
            kvscope.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as ending:
        return ending.exit_code
    except click.ClickException as error:
        error.show()
        return InputError.exit_code
    except GateError as error:
        return error.exit_code
    except KvscopeError as error:
        say(f"error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard(sys.stdout)
    except OSError as error:
        say(f"error: {error}. Check free space and permissions, and try again.")
        return MachineError.exit_code
    return 0

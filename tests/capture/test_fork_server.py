"""The limits of a simulated start, on a server that only pretends to be an engine."""

import sys

import psutil
import pytest

from profiler.capture.fork_server import MEMORY_VARIABLE, TIME_VARIABLE, Limits, RunningForkServer
from profiler.capture.install_context import download_progress
from profiler.core.errors import InputError, SimulationError
from profiler.engines.base.simulation import ForkServer

SERVER = """
import json, os, socket, sys, time
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
stream = listener.accept()[0].makefile("rw")
for line in stream:
    print(json.dumps({"answer": eval(json.loads(line)["do"])}), file=stream, flush=True)
"""


def ask(tmp_path, *expressions, code=SERVER):
    log, limits = tmp_path / "engine.log", Limits()
    log.write_text("the last line\n")
    with (
        RunningForkServer(ForkServer((sys.executable, "-S", "-c", code), {})) as server,
        server.connect(limits, log) as connection,
    ):
        return [
            server.exchange(connection, {"do": each}, limits, log)["answer"] for each in expressions
        ]


def test_it_has_a_home_of_its_own_and_ends_with_us(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    pid, names = ask(tmp_path, "os.getpid()", "list(os.environ)")
    assert set(names) - {"LC_CTYPE"} == {"HOME", "TMPDIR"}
    assert not psutil.pid_exists(pid)


def test_a_start_is_ended_at_its_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(MEMORY_VARIABLE, "100MiB")
    with pytest.raises(SimulationError, match=f"more than 100.0 MiB.*{MEMORY_VARIABLE}"):
        ask(tmp_path, "(b'x' * 200_000_000, time.sleep(60))")


@pytest.mark.slow
def test_a_start_is_ended_at_its_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(TIME_VARIABLE, "1")
    with pytest.raises(SimulationError, match=f"more than 1 s.*{TIME_VARIABLE}"):
        ask(tmp_path, "time.sleep(60)")


def test_a_limit_that_cannot_be_read_is_named(monkeypatch):
    monkeypatch.setenv(TIME_VARIABLE, "soon")
    with pytest.raises(InputError, match=f"{TIME_VARIABLE} takes a whole number"):
        Limits()


def test_a_crash_quotes_the_last_output(tmp_path):
    with pytest.raises(SimulationError, match=r"ended early.*the last line"):
        ask(tmp_path, "os._exit(1)")
    with pytest.raises(SimulationError, match="No module named 'no_engine'"):
        ask(tmp_path, code="import no_engine")


def test_an_install_says_how_much_has_been_downloaded():
    output = "Downloading torch (1.5GiB)\nDownloading numpy (512.0MiB)\n Downloaded numpy\n"
    assert download_progress(output) == "Downloaded 512.0 MiB of at least 2.00 GiB"
    assert download_progress("Resolved 3 packages\n") is None

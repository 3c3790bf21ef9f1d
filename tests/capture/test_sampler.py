"""Sampling host memory, and what holds for the sampler's process whatever it samples."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from profiler.capture.process import KeptProcess
from profiler.capture.sampler.client import Sampler
from profiler.core.samples import read_samples
from profiler.core.units import MIB
from tests.support.nvml.waiting import is_running, wait_until

POOL_BYTES = 64 * MIB

# On SIGUSR1 it leaves an orphan in another session to fill a pool.
SERVER = f"""
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.write(1, b"ready\\n")
signal.sigwait([signal.SIGUSR1])
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    pool = b"x" * {POOL_BYTES}
time.sleep(120)
"""

OWNER = """
import os, pathlib, sys, time
from profiler.capture.sampler.client import Sampler
with Sampler([], pathlib.Path(sys.argv[1])) as sampler:
    if not os.fork():  # holds the socket open
        sys.stdin.read()
        os._exit(0)
    print(sampler.pid, flush=True)
    time.sleep(120)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "samples.csv"


@pytest.mark.slow
def test_host_memory_follows_the_whole_tree(path):
    origin = time.monotonic()
    with Sampler([], path, origin) as sampler:
        with KeptProcess([sys.executable, "-ISc", SERVER], {}, 1) as server, server.output:
            server.output.readline()
            sampler.watch(server.keeper_pid)
            assert wait_until(sampler.latest_bytes)
            pages = int(Path(f"/proc/{server.pid}/statm").read_text().split()[1])
            alone = pages * os.sysconf("SC_PAGE_SIZE")
            assert sampler.latest_bytes() == pytest.approx(alone, abs=MIB)
            os.kill(server.pid, signal.SIGUSR1)
            assert wait_until(lambda: (sampler.latest_bytes() or 0) > alone + POOL_BYTES)
        sampler.wait_for_release(30)
    summary, series = sampler.summary(), read_samples(path)["host"]
    assert (summary.kind, summary.method) == ("host", "resident memory of the process tree")
    assert [(d.id, d.baseline_bytes, d.released) for d in summary.devices] == [("host", 0, True)]
    assert POOL_BYTES + alone < series.peak() < POOL_BYTES + 3 * alone
    assert (series.after(0), series.used_bytes[-1]) == (0, 0)
    assert 0 < series.times_s[0] < series.times_s[-1] <= time.monotonic() - origin


def test_the_working_directory_and_python_variables_do_not_matter(tmp_path, monkeypatch):
    for module in ("json", "profiler"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONHOME", "/nowhere")
    with Sampler([], Path("samples.csv")):
        pass
    assert read_samples(tmp_path / "samples.csv")["host"].peak() == 0


def test_the_child_imports_nothing_heavy():
    code = (
        "import sys; before = set(sys.modules)\n"
        "from profiler.capture.sampler import child, gpu, host\n"
        "new = {name.partition('.')[0] for name in sys.modules.keys() - before}\n"
        "print(*sorted(new - sys.stdlib_module_names))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert imported.split() == ["profiler", "pynvml"]


def test_ctrl_c_does_not_end_sampling(path):
    with Sampler([], path) as sampler:
        assert os.getsid(sampler.pid) != os.getsid(0)
        os.kill(sampler.pid, signal.SIGINT)
        sampler.wait_for_release(30)
    assert sampler.summary().devices[0].released


def test_a_killed_sampler_is_reported_and_its_samples_are_kept(path):
    with Sampler([], path) as sampler:
        os.kill(sampler.pid, signal.SIGKILL)
        sampler.watch(os.getpid())
        sampler.wait_for_release(600)
    assert sampler.summary().errors == ("The sampler ended early: it was killed.",)
    series = read_samples(path)["host"]
    assert (series.peak(), series.before(time.monotonic())) == (0, None)


def test_a_sampler_that_cannot_start_is_reported(path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(path.with_name("no-python")))
    with Sampler([], path) as sampler:
        sampler.wait_for_release(600)
    summary = sampler.summary()
    assert "could not be started" in summary.errors[0]
    assert summary.devices[0].baseline_bytes is None


def test_a_full_disk_is_reported_and_live_figures_go_on(path):
    path.symlink_to("/dev/full")
    with Sampler([], path) as sampler:
        assert wait_until(lambda: sampler.latest_bytes() == 0)
    assert "Cannot write samples.csv: No space left on device" in sampler.summary().errors[0]


@pytest.mark.slow
def test_the_sampler_ends_when_its_owner_is_killed(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER, path], **pipes) as owner:
        pid = int(owner.stdout.readline())
        owner.kill()
        assert wait_until(lambda: not is_running(pid))
    assert read_samples(path)["host"].peak() == 0

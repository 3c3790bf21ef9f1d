"""What only a real card can confirm. They need a GPU that nobody else is using."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from profiler.capture.devices import visibility_env
from profiler.capture.process import KeptProcess
from profiler.capture.sampler.client import Sampler
from profiler.core.samples import read_samples
from profiler.core.units import GIB, MIB
from tests.support.torch import PYTHON

pytestmark = pytest.mark.gpu

# pause() prints a value, then holds the GPU's memory still until the test sends SIGUSR1.
PRELUDE = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
import torch
def pause(value=0):
    torch.cuda.synchronize()
    print("paused", value, flush=True)
    signal.sigwait([signal.SIGUSR1])
torch.ones(1, device="cuda").add_(1)
"""

ALLOCATION = f"""
pause()
block = torch.empty({GIB}, dtype=torch.uint8, device="cuda")
pause()
del block
torch.cuda.empty_cache()
pause()
"""

GRAPH_CAPTURE = f"""
source = torch.ones({256 * MIB}, dtype=torch.uint8, device="cuda")
source + 1
torch.cuda.empty_cache()
pause(torch.cuda.memory_reserved())
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = source + 1
pause(torch.cuda.memory_reserved())
"""


def ask_torch(device, expression):
    command = [PYTHON, "-c", f"import torch; print({expression})"]
    env = os.environ | visibility_env([device])
    return subprocess.check_output(command, env=env, text=True).splitlines()[-1]


@contextmanager
def torch_script(code, device, sampler):
    env = os.environ | visibility_env([device])
    with KeptProcess([PYTHON, "-c", PRELUDE + code], env, 10) as script, script.output:
        sampler.watch(script.keeper_pid)
        yield script


def sample_pauses(code, device, path):
    """Return the summary, and at each pause the script's value and the sampled bytes."""
    pauses, output = [], []
    with Sampler([device], path) as sampler:
        with torch_script(code, device, sampler) as script:
            for line in script.output:
                output.append(line.decode())
                if line.startswith(b"paused"):
                    # The test is of what a steady level reads as, so each is held for a while.
                    time.sleep(1.5)
                    pauses.append((int(line.split()[1]), time.monotonic()))
                    os.kill(script.pid, signal.SIGUSR1)
        assert script.poll() == 0, "".join(output)
        sampler.wait_for_release(30)
    series = read_samples(path)[device.uuid]
    return sampler.summary(), [(value, series.before(t)) for value, t in pauses]


def test_a_known_allocation_and_its_release_are_seen(devices, tmp_path):
    summary, pauses = sample_pauses(ALLOCATION, devices[0], tmp_path / "samples.csv")
    before, held, freed = (used for _, used in pauses)
    assert held - before == pytest.approx(GIB, abs=8 * MIB)
    assert freed == pytest.approx(before, abs=8 * MIB)
    (sampled,) = summary.devices
    assert (sampled.released, sampled.shared, sampled.errors) == (True, False, ())


def test_graph_capture_shows_as_a_step(devices, tmp_path):
    _, pauses = sample_pauses(GRAPH_CAPTURE, devices[0], tmp_path / "samples.csv")
    (reserved_before, used_before), (reserved_after, used_after) = pauses
    pool_bytes = reserved_after - reserved_before
    assert pool_bytes >= 256 * MIB
    # The driver's own memory for the graph and its stream comes on top of torch's pool.
    assert pool_bytes <= used_after - used_before <= pool_bytes + 256 * MIB


def test_cudas_total_is_nvmls_less_the_reserved(devices):
    if devices[0].cuda_total_bytes is None:
        pytest.skip("this driver does not report reserved memory")
    assert int(ask_torch(devices[0], "torch.cuda.mem_get_info()[1]")) == devices[0].cuda_total_bytes


def test_a_server_gets_the_device_that_is_sampled(devices):
    for device in devices:
        uuid = ask_torch(device, "torch.cuda.get_device_properties(0).uuid")
        assert uuid == device.uuid.partition("-")[2]

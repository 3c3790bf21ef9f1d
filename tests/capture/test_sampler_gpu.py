import os
import sys
import time
from contextlib import contextmanager

import pytest

from profiler.capture.process import KeptProcess
from profiler.capture.sampler.client import Sampler
from profiler.core.machine import Device
from profiler.core.samples import read_samples
from profiler.core.units import GIB, MIB
from tests.support.nvml import Error, StandInNvml
from tests.support.nvml.waiting import is_running, wait_until

# Above the kernel's limit, so no local process has these ids: they are how a host's ids look.
HOST_PID = 2**22 + 1
OTHER_HOST_PID = 2**22 + 2


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    nvml = StandInNvml.create(tmp_path, 8)
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    return nvml


@pytest.fixture
def path(tmp_path):
    return tmp_path / "samples.csv"


def sampler_of(gpus, path, **options):
    devices = [Device(uuid=gpu.uuid, name=gpu.name, visible_as=gpu.uuid) for gpu in gpus]
    return Sampler(devices, path, **options)


@contextmanager
def watched_server(sampler):
    command = [sys.executable, "-ISc", "import time; time.sleep(120)"]
    with KeptProcess(command, {}, 1) as server, server.output:
        sampler.watch(server.keeper_pid)
        yield server


def wait_for_lists(gpu, count):
    target = gpu.lists_served + count
    assert wait_until(lambda: gpu.lists_served >= target)


def shows(sampler, size_bytes):
    def check():
        sampler.wait_for_release(0)  # brings a report without waiting for the next regular one
        return sampler.latest_bytes() == size_bytes

    return wait_until(check)


def test_an_allocation_and_its_release(nvml, path):
    idle, busy = nvml.devices[5], nvml.devices[2]
    busy.set_used(4 * MIB)
    origin = time.monotonic()
    with sampler_of([idle, busy], path, origin=origin) as sampler:
        with watched_server(sampler) as server:
            before = time.monotonic() - origin
            busy.allocate(3 * GIB, pid=server.pid)
            assert wait_until(lambda: sampler.latest_bytes() == 3 * GIB)
            held = time.monotonic() - origin
        sampler.wait_for_release(30)
    summary, series = sampler.summary(), read_samples(path)
    assert (summary.kind, summary.method) == ("nvml", "NVML memory info v2")
    assert [(d.id, d.baseline_bytes, d.released, d.shared) for d in summary.devices] == [
        (idle.uuid, 0, True, False),
        (busy.uuid, 4 * MIB, True, False),
    ]
    assert 0 < summary.rate_hz <= 101
    assert summary.largest_gap_s > 0
    assert series[idle.uuid].peak() == 0
    assert series[busy.uuid].before(before) == 4 * MIB
    assert series[busy.uuid].before(held) == 3 * GIB + 4 * MIB
    assert series[busy.uuid].used_bytes[-1] == 4 * MIB


def test_memory_that_stays_is_flagged(nvml, path):
    with sampler_of(nvml.devices[:2], path) as sampler:
        nvml.devices[0].set_used(GIB)
        nvml.devices[1].set_used(2 * MIB)
        sampler.wait_for_release(0.05)
    assert [device.released for device in sampler.summary().devices] == [False, True]


@pytest.mark.parametrize("error", [Error.FUNCTION_NOT_FOUND, Error.UNKNOWN], ids=["old", "wsl"])
def test_v1_is_the_fallback_and_is_kept_to(nvml, path, error):
    gpu = nvml.devices[0]
    gpu.set_v2_error(error)
    with sampler_of([gpu], path) as sampler:
        gpu.set_v2_error(Error.NONE)
    summary = sampler.summary()
    assert summary.method == "NVML memory info v1"
    assert not summary.devices[0].shared
    assert set(read_samples(path)[gpu.uuid].used_bytes) == {gpu.reserved_bytes}


def test_unified_memory_is_unknown_with_a_reason(nvml, path):
    gpu = nvml.devices[0]
    gpu.set_error(Error.NOT_SUPPORTED)
    with sampler_of([gpu], path) as sampler:
        sampler.wait_for_release(600)
        assert sampler.latest_bytes() is None
    (device,) = sampler.summary().devices
    assert (device.baseline_bytes, device.released) == (None, None)
    assert "unified" in device.errors[0]
    assert read_samples(path)[gpu.uuid].peak() is None


def test_a_failing_device_leaves_a_gap_and_the_others_go_on(nvml, path):
    failing, healthy = nvml.devices[:2]
    with sampler_of([failing, healthy], path) as sampler:
        failing.set_used(2 * GIB)
        assert shows(sampler, 2 * GIB)
        failing.set_error(Error.GPU_IS_LOST)
        healthy.set_used(GIB)
        assert shows(sampler, GIB)
        during = time.monotonic()
        failing.set_used(3 * GIB)
        failing.set_error(Error.NONE)
        assert shows(sampler, 3 * GIB)
    series = read_samples(path)
    assert series[failing.uuid].peak(end=during) == 2 * GIB
    assert series[failing.uuid].before(during) is None
    assert series[failing.uuid].peak(during) == 3 * GIB
    assert series[healthy.uuid].before(during) == GIB
    errors = [device.errors for device in sampler.summary().devices]
    assert errors == [("Reading memory failed: GPU is lost.",), ()]


def test_nvml_that_starts_late_gives_samples_but_no_baseline(nvml, path):
    gpu = nvml.devices[0]
    gpu.set_used(GIB)
    nvml.set_init_error(Error.DRIVER_NOT_LOADED)
    with sampler_of(nvml.devices, path) as sampler:
        nvml.set_init_error(Error.NONE)
        assert wait_until(lambda: read_samples(path)[gpu.uuid].peak() == GIB)
        assert sampler.latest_bytes() is None
    assert "NVML failed to start: Driver Not Loaded." in sampler.summary().errors
    assert sampler.summary().devices[0].baseline_bytes is None


def test_a_hang_before_the_baseline_does_not_hold_up_the_run(nvml, path):
    nvml.devices[0].set_hung(True)
    with sampler_of(nvml.devices[:1], path, start_timeout_s=0.2) as sampler:
        sampler.watch(os.getpid())
        sampler.wait_for_release(600)
        assert sampler.latest_bytes() is None
    assert sampler.summary().errors == ("Nothing was sampled: no baseline came within 0.2 s.",)


@pytest.mark.slow
def test_hangs_during_the_run_are_gaps(nvml, path):
    gpu = nvml.devices[0]
    with sampler_of([gpu], path) as sampler:
        pid = sampler.pid
        gpu.set_hung(True)
        assert wait_until(lambda: sampler.latest_bytes() is None)
        during = time.monotonic() - 0.01
        gpu.set_used(GIB)
        gpu.set_hung(False)
        assert shows(sampler, GIB)
        gpu.set_hung(True)
        sampler.wait_for_release(0.1)
    assert not is_running(pid)
    assert "No reading came for" in sampler.summary().errors[0]
    series = read_samples(path)[gpu.uuid]
    assert (series.after(0), series.before(during), series.peak(during)) == (0, None, GIB)


def test_users_at_the_baseline(nvml, path):
    computing, drawing, hidden, unlisted = nvml.devices[:4]
    computing.set_processes({HOST_PID: MIB, OTHER_HOST_PID: MIB})
    drawing.set_processes({HOST_PID: MIB}, graphics=True)
    hidden.set_used(2 * GIB)
    unlisted.set_list_error(Error.NO_PERMISSION)
    with sampler_of(nvml.devices[:4], path) as sampler:
        pass
    devices = sampler.summary().devices
    assert [(device.shared, device.other_processes) for device in devices] == [
        (True, 2),
        (True, 1),
        (True, None),
        (False, None),
    ]
    assert devices[2].sharing_note == "2.00 GiB was in use before the server started."
    assert "Insufficient Permissions" in devices[3].sharing_note


@pytest.mark.slow
def test_another_process_during_the_run_is_told_from_the_server(nvml, path):
    alone, visited, in_container = nvml.devices[:3]
    with sampler_of(nvml.devices, path) as sampler, watched_server(sampler) as server:
        alone.allocate(GIB, pid=server.pid)
        visited.allocate(GIB, pid=server.pid)
        visited.allocate(GIB)
        # The host's id for the server happens to be that of an unrelated local process.
        in_container.allocate(GIB, pid=server.pid, listed_as=os.getpid())
        # Two lists each: the server must outlive the sampler's work on the first.
        for gpu, count in [(gpu, gpu.lists_served) for gpu in (alone, visited, in_container)]:
            assert wait_until(lambda gpu=gpu, count=count: gpu.lists_served > count + 1)
    devices = sampler.summary().devices[:3]
    assert [(device.shared, device.other_processes) for device in devices] == [
        (False, 0),
        (True, 1),
        (False, None),
    ]
    assert devices[0].sharing_note is None
    assert devices[1].sharing_note == "Another process used this GPU during the run."
    assert "cannot be ruled out" in devices[2].sharing_note


@pytest.mark.slow
def test_ids_from_outside_a_container(nvml, path):
    host_ids_only, visited = nvml.devices[:2]
    with sampler_of(nvml.devices, path) as sampler, watched_server(sampler) as server:
        host_ids_only.allocate(GIB, pid=server.pid, listed_as=HOST_PID)
        visited.allocate(GIB, pid=server.pid)
        visited.set_processes({OTHER_HOST_PID: GIB})
        wait_for_lists(visited, 3)
    devices = sampler.summary().devices[:2]
    assert [(d.shared, d.other_processes) for d in devices] == [(False, None), (True, 1)]

import json
import os
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from profiler.capture.devices import find_machine, nvml_problem, visibility_env
from profiler.core import errors
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Machine
from profiler.core.units import GIB, MIB
from tests.support.nvml import Error, StandInNvml

# NVML is loaded once per process, so each question gets a fork that has not loaded it yet.
ANSWERER = """
import json, os, sys
from profiler.capture import devices
from profiler.core.machine import Device, Machine
Machine(devices=[Device(uuid="", name="", visible_as="")])
for line in sys.stdin:
    if not os.fork():
        expression, env = json.loads(line)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(env)
        try:
            answer = [None, eval(expression, vars(devices))]
        except Exception as error:
            answer = [type(error).__name__, str(error)]
        print(json.dumps(answer), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    env = os.environ | StandInNvml.create(tmp_path_factory.mktemp("nvml")).env
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ANSWERER], env=env, **pipes) as process:
        yield process


@pytest.fixture
def nvml(tmp_path):
    return StandInNvml.create(tmp_path, 4, total_bytes=80 * GIB, reserved_bytes=500 * MIB)


@pytest.fixture
def ask(answerer, nvml):
    def ask(expression, visible=None):
        env = nvml.env | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        print(json.dumps([expression, env]), file=answerer.stdin, flush=True)
        error, answer = json.loads(answerer.stdout.readline())
        if error:
            raise getattr(errors, error, AssertionError)(answer)
        return answer

    return ask


@pytest.fixture
def find(ask):
    return lambda visible=None, gpus=None: Machine.model_validate(
        ask(f"find_machine({gpus!r}).model_dump()", visible)
    )


def uuids(devices):
    return [device.uuid for device in devices]


def test_describes_the_gpus_and_the_host(find, nvml):
    machine = find()
    assert uuids(machine.devices) == uuids(nvml.devices)
    first = machine.devices[0]
    assert (first.name, first.compute_capability) == ("NVIDIA H100 80GB HBM3", "9.0")
    assert (first.total_bytes, first.cuda_total_bytes) == (80 * GIB, 80 * GIB - 500 * MIB)
    assert (machine.driver_version, machine.cuda_version) == ("580.65.06", "13.0")
    assert machine.cpu
    assert machine.cpu_count >= 1
    assert machine.host_memory_bytes > 0


@pytest.mark.parametrize(
    ("visible", "gpus", "indices"),
    [
        ("3,1", None, [3, 1]),
        (" 2, 0,", None, [2, 0]),
        ("GPU-2a1b,0", None, [2, 0]),
        ("1,9,2", None, [1]),
        ("0,-1,2", None, [0]),
        ("", None, []),
        ("-1", None, []),
        ("NoDevFiles", None, []),
        (None, "2,0", [2, 0]),
        ("2,3", "3", [3]),
        ("2,3", "gpu-2A", [2]),
    ],
)
def test_selection(find, nvml, visible, gpus, indices):
    devices = find(visible, gpus).devices
    assert uuids(devices) == [nvml.devices[index].uuid for index in indices]
    assert visibility_env(devices)["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, indices))


def test_the_server_numbers_gpus_as_nvml_does(find):
    assert visibility_env(find().devices)["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(
    ("visible", "gpus", "message"),
    [
        ("2,3", "0", r"'0' is not a visible GPU. Choose from: 2 \(NVIDIA H100.*, 3 \("),
        (None, "0,seven", "'seven' is not a visible GPU"),
        (None, "", "'' is not a visible GPU"),
        (None, "1,GPU-1a", "twice"),
        ("", "0", "no GPU is visible"),
        ("7", None, "CUDA_VISIBLE_DEVICES=7 names no GPU"),
        ("GPU-", None, "names no GPU"),
        ("0,0", None, "twice"),
    ],
)
def test_a_bad_selection_is_refused(find, visible, gpus, message):
    with pytest.raises(InputError, match=message):
        find(visible, gpus)


def test_gpus_that_a_cgroup_withholds_are_not_numbered(find, nvml):
    nvml.devices[0].set_open_error(Error.NO_PERMISSION)
    (device,) = find("0").devices
    assert (device.uuid, device.visible_as) == (nvml.devices[1].uuid, "0")


def test_a_lost_gpu_is_an_error_only_if_it_is_wanted(find, nvml):
    nvml.devices[0].set_open_error(Error.GPU_IS_LOST)
    with pytest.raises(MachineError, match="GPU 0 does not answer: GPU is lost"):
        find()
    assert [device.visible_as for device in find(gpus="1").devices] == [nvml.devices[1].uuid]


def test_mig_instances(find, nvml):
    first, second = nvml.split_into_mig(0, 2)
    (device,) = find(second.uuid).devices
    assert (device.uuid, device.visible_as) == (second.uuid, second.uuid)
    assert (device.total_bytes, device.compute_capability) == (80 * GIB // 7, "9.0")
    assert uuids(find("0").devices) == [first.uuid]
    assert uuids(find(gpus=second.uuid[:8]).devices) == [second.uuid]


def test_a_gpu_keeps_its_index_unless_a_card_before_it_is_split_or_lost(find, nvml):
    nvml.split_into_mig(2, 2)
    first, second, last = find(gpus="0,1,3").devices
    assert [each.visible_as for each in (first, second, last)] == ["0", "1", last.uuid]
    assert visibility_env([first, second])["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert visibility_env([first, last])["CUDA_VISIBLE_DEVICES"] == f"{first.uuid},{last.uuid}"
    nvml.devices[1].set_open_error(Error.GPU_IS_LOST)
    assert find(gpus="0").devices[0].visible_as == "0"


def test_a_mig_instance_that_is_the_only_device_is_number_0(find, nvml):
    (instance,) = nvml.split_into_mig(0, 1)
    for withheld in nvml.devices[1:4]:
        withheld.set_open_error(Error.NO_PERMISSION)
    (device,) = find(instance.uuid).devices
    assert (device.uuid, device.visible_as) == (instance.uuid, "0")


def test_a_mig_card_without_instances(find, nvml):
    nvml.split_into_mig(0, 0)
    with pytest.raises(MachineError, match="MIG mode and has no instance"):
        find("0")


def test_figures_that_nvml_withholds_are_none(find, ask, nvml):
    nvml.devices[0].set_used(GIB)
    nvml.devices[1].set_v2_error(Error.FUNCTION_NOT_FOUND)
    nvml.devices[2].set_error(Error.NOT_SUPPORTED)
    _, old_driver, unified = find("0,1,2").devices
    assert (old_driver.total_bytes, old_driver.cuda_total_bytes) == (80 * GIB, None)
    assert unified.total_bytes is None
    in_use = ask("memory_in_use(find_machine().devices)", "0,1,2")
    assert in_use == dict(zip(uuids(nvml.devices[:3]), [GIB, 500 * MIB, None], strict=True))


def test_a_broken_driver_is_never_a_silent_cpu_run(find, ask, nvml):
    assert ask("nvml_problem()") is None
    nvml.set_init_error(Error.VERSION_MISMATCH)
    with pytest.raises(MachineError, match=r"version mismatch.*reboot.*CUDA_VISIBLE_DEVICES="):
        find()
    assert find("").backend == "cpu"
    assert "reboot" in ask("nvml_problem()")
    assert ask("memory_in_use([Device(uuid='GPU-a', name='', visible_as='0')])") == {"GPU-a": None}


def test_a_hung_driver_is_given_up_on(ask, nvml):
    nvml.devices[0].set_hung(True)
    assert "Timeout" in ask("globals().update(_NVML_TIMEOUT_S=0.05) or nvml_problem()")


@pytest.mark.skipif(
    any("0x10de" in vendor.read_text() for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")),
    reason="this machine has NVIDIA hardware",
)
def test_the_library_without_any_card_means_no_gpus(find, nvml):
    nvml.set_init_error(Error.DRIVER_NOT_LOADED)
    assert find("0").devices == ()


@pytest.mark.skipif(
    bool(find_library("nvidia-ml")) or Path("/dev/nvidiactl").exists(),
    reason="this machine has an NVIDIA driver",
)
def test_no_driver_means_the_cpu():
    assert find_machine().backend == "cpu"
    assert "Install the NVIDIA driver" in nvml_problem()

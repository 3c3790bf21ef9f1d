"""Finds the GPUs that a server started from here would get, and describes the host."""

import os
import platform
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from profiler.capture.sampler.gpu import MemoryGauge
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Device, Machine

_T = TypeVar("_T")

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MEANS_NO_GPU = {"", "-1", "none", "void", "nodevfiles"}  # the last is Slurm's
_FORCE_CPU = f"To measure on the CPU instead, set {_VISIBLE}= (empty)."
_NVML_TIMEOUT_S = 60.0
_NEXT_STEPS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "Install the NVIDIA driver; in a container, pass `--gpus all` and include `utility` in "
        "NVIDIA_DRIVER_CAPABILITIES."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Load the driver with `sudo modprobe nvidia`, or reboot.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "The driver was probably upgraded while it was loaded, so reboot."
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "Ask for access to /dev/nvidia*.",
}


@dataclass(frozen=True)
class _Card:
    """A physical GPU, at the index that CUDA gives it in PCI order."""

    index: int
    uuid: str = ""
    devices: tuple[Device, ...] = ()
    """The card itself or, in MIG mode, its instances."""
    problem: str | None = None

    @property
    def is_whole(self) -> bool:
        """It answers, and is not in MIG mode."""
        return [device.uuid for device in self.devices] == [self.uuid]


def find_machine(gpus: str | None = None) -> Machine:
    """Describe this machine, with the GPUs that CUDA_VISIBLE_DEVICES and then `--gpus` leave.

    Both lists hold indices as nvidia-smi shows them, or UUIDs or their beginnings.
    """
    visible = os.environ.get(_VISIBLE)
    cards: list[_Card] = []
    driver_version = cuda_version = None
    if visible is None or visible.strip().lower() not in _MEANS_NO_GPU:
        try:
            cards, driver_version, cuda_version = _query_nvml(_list_gpus)
        except pynvml.NVMLError as error:
            if not _means_no_driver(error):
                raise MachineError(f"{_explain(error)} {_FORCE_CPU}") from None
    chosen = _visible_choices(cards, visible)
    if gpus is not None:
        chosen = _pick(cards, chosen, gpus)
    return Machine(
        devices=_usable_devices(cards, chosen),
        driver_version=driver_version,
        cuda_version=cuda_version,
        cpu=_cpu_name(),
        cpu_count=len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count(),
        host_memory_bytes=psutil.virtual_memory().total,
    )


def nvml_problem() -> str | None:
    """Why NVML cannot be used here, with the next step; None if it can."""
    try:
        cards, _, _ = _query_nvml(_list_gpus)
    except pynvml.NVMLError as error:
        return _explain(error)
    if any(card.devices for card in cards):
        return None
    if cards:
        return cards[0].problem
    return "NVML shows no GPU that this user may open. Ask the scheduler or container for one."


def memory_in_use(devices: Sequence[Device]) -> dict[str, int | None]:
    """Bytes in use by UUID. Where `reserved_bytes` is unknown, they include the reserved ones."""

    def used_bytes(uuid: str) -> int | None:
        with suppress(pynvml.NVMLError):
            return int(MemoryGauge().read(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used)
        return None

    uuids = [device.uuid for device in devices]
    if uuids:
        with suppress(pynvml.NVMLError):
            return _query_nvml(lambda: {uuid: used_bytes(uuid) for uuid in uuids})
    return dict.fromkeys(uuids)


def processes_on(devices: Sequence[Device]) -> dict[str, set[int]]:
    """Process ids by UUID; none where NVML hides them."""

    def pids(uuid: str) -> set[int]:
        handle = _optional(pynvml.nvmlDeviceGetHandleByUUID, uuid)
        listed = handle and _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return {process.pid for process in listed or ()}

    with suppress(pynvml.NVMLError):
        return _query_nvml(lambda: {device.uuid: pids(device.uuid) for device in devices})
    return {device.uuid: set() for device in devices}


def visibility_env(devices: Sequence[Device]) -> dict[str, str]:
    """The variables that give a server exactly these devices, in this order."""
    if not devices:
        return {_VISIBLE: ""}
    # CUDA's default order is fastest first, and NVML's is by PCI bus.
    entries = [device.visible_as for device in devices]
    if not all(map(str.isdigit, entries)):  # indices and UUIDs are not mixed
        entries = [device.uuid for device in devices]
    return {_VISIBLE: ",".join(entries), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _query_nvml(query: Callable[[], _T]) -> _T:
    """Use a thread that can be abandoned, since a hung driver may never answer."""
    answer: Future[_T] = Future()

    def ask() -> None:
        try:
            pynvml.nvmlInit()
            try:
                result = query()
            finally:
                _optional(pynvml.nvmlShutdown)
            answer.set_result(result)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="nvml", daemon=True).start()
    with suppress(TimeoutError):
        return answer.result(_NVML_TIMEOUT_S)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    with suppress(pynvml.NVMLError):
        return query(*arguments)
    return None


def _explain(error: Any) -> str:
    next_step = _NEXT_STEPS.get(error.value, "Check that `nvidia-smi` works.")
    return f"NVIDIA's management library failed: {str(error).rstrip('.')}. {next_step}"


def _means_no_driver(error: Any) -> bool:
    """A partial driver is an error only if there is a GPU: login nodes often have the library."""
    if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
        return not Path("/dev/nvidiactl").exists()
    if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
        vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
        nvidia = (vendor.parent for vendor in vendors if vendor.read_text().strip() == "0x10de")
        return not any((slot / "class").read_text().startswith("0x03") for slot in nvidia)
    return False


def _list_gpus() -> tuple[list[_Card], str | None, str | None]:
    cards: list[_Card] = []
    for nvml_index in range(pynvml.nvmlDeviceGetCount()):
        try:
            cards.append(_read_card(pynvml.nvmlDeviceGetHandleByIndex(nvml_index), len(cards)))
        except pynvml.NVMLError as error:
            # CUDA does not number the GPUs that a cgroup withholds.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                problem = f"GPU {len(cards)} does not answer: {error}. Check `nvidia-smi`."
                cards.append(_Card(len(cards), problem=problem))
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion_v2)
    cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
    return cards, _optional(pynvml.nvmlSystemGetDriverVersion), cuda_version


def _read_card(handle: object, index: int) -> _Card:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    mig_mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mig_mode or mig_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return _Card(index, uuid, (_read_device(handle, capability, str(index)),))
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = [_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    instances = tuple(_read_device(each, capability) for each in found if each is not None)
    empty = f"GPU {index} is in MIG mode and has no instance. Create one with `nvidia-smi mig`."
    return _Card(index, uuid, instances, None if instances else empty)


def _read_device(
    handle: object, capability: tuple[int, int] | None, visible_as: str | None = None
) -> Device:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    memory = _optional(MemoryGauge().read, handle)
    return Device(
        uuid=uuid,
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "Unknown NVIDIA GPU",
        visible_as=visible_as or uuid,
        total_bytes=getattr(memory, "total", None),
        reserved_bytes=getattr(memory, "reserved", None),
        compute_capability=f"{capability[0]}.{capability[1]}" if capability else None,
    )


@dataclass(frozen=True)
class _Choice:
    """What one entry of a list of GPUs names."""

    card: _Card
    instance: int = 0
    """Given a whole card in MIG mode, CUDA uses its first instance."""


def _resolve(cards: Sequence[_Card], entry: str) -> _Choice | None:
    entry = entry.strip().lower()
    if entry.isascii() and entry.isdigit():
        matches = [_Choice(card) for card in cards if str(card.index) == (entry.lstrip("0") or "0")]
    elif entry.startswith("gpu-"):
        matches = [_Choice(card) for card in cards if card.uuid.lower().startswith(entry)]
    elif entry.startswith("mig-"):
        matches = [
            _Choice(card, instance)
            for card in cards
            for instance, device in enumerate(card.devices)
            if device.uuid.lower().startswith(entry)
        ]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def _visible_choices(cards: Sequence[_Card], visible: str | None) -> list[_Choice]:
    if visible is None or not cards:
        return [_Choice(card) for card in cards]
    chosen: list[_Choice] = []
    for entry in visible.split(","):
        choice = _resolve(cards, entry)
        if choice is None:  # CUDA stops at the first entry that names nothing
            break
        if choice in chosen:
            raise InputError(f"{_VISIBLE}={visible} names a GPU twice. Remove the repeat.")
        chosen.append(choice)
    if not chosen:
        everything = _list([_Choice(card) for card in cards])
        raise InputError(f"{_VISIBLE}={visible} names no GPU. {everything} {_FORCE_CPU}")
    return chosen


def _pick(cards: Sequence[_Card], visible: Sequence[_Choice], gpus: str) -> list[_Choice]:
    if not visible:
        raise InputError(
            f"--gpus {gpus}: no GPU is visible here. `kvscope doctor` says why. "
            "To plan for another machine, use --dry-run --gpu NAME."
        )
    unrestricted = _VISIBLE not in os.environ
    picked: list[_Choice] = []
    for entry in gpus.split(","):
        choice = _resolve(cards, entry)
        if choice is None or not (unrestricted or choice in visible):
            raise InputError(f"--gpus: '{entry.strip()}' is not a visible GPU. {_list(visible)}")
        if choice in picked:
            raise InputError(f"--gpus {gpus} names a GPU twice. Remove the repeat.")
        picked.append(choice)
    return picked


def _list(choices: Sequence[_Choice]) -> str:
    devices = [each.card.devices[each.instance] for each in choices if each.card.devices]
    names = ", ".join(f"{device.visible_as} ({device.name})" for device in devices)
    return f"Choose from: {names}." if names else "None of the GPUs answers."


def _usable_devices(cards: Sequence[_Card], chosen: Sequence[_Choice]) -> tuple[Device, ...]:
    for choice in chosen:
        if choice.card.problem:
            raise MachineError(f"{choice.card.problem} --gpus can leave it out. {_FORCE_CPU}")
    return tuple(_named_for_cuda(cards, choice) for choice in chosen)


def _named_for_cuda(cards: Sequence[_Card], choice: _Choice) -> Device:
    """Some engines crash on a UUID, so a device has its index unless CUDA may count otherwise."""
    card = choice.card
    device = card.devices[choice.instance]
    is_only_device = len(cards) == len(card.devices) == 1  # such as a container's MIG instance
    has_index = is_only_device or all(each.is_whole for each in cards[: card.index + 1])
    return device.model_copy(update={"visible_as": str(card.index) if has_index else device.uuid})


def _cpu_name() -> str | None:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine() or None

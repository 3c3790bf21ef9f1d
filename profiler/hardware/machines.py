"""A machine that is described by the name of its GPU, so that it need not be at hand."""

from profiler.core.errors import InputError
from profiler.core.machine import Device, Machine
from profiler.core.request import CPU
from profiler.hardware.gpus import find_gpu, split_count


def described_machine(text: str, default_count: int) -> Machine:
    """`text` is `h100`, `8xh100`, a size such as `24GiB`, or `cpu`."""
    count, name = split_count(text)
    if name.lower() == CPU:
        return Machine()
    if not name:
        raise InputError("--gpu is empty. Name a GPU, as in --gpu h100.")
    gpu = find_gpu(name)
    card = Device(
        uuid="",
        name=gpu.nvml_name or gpu.name,  # a run's id holds the name that NVML gives
        visible_as="",
        compute_capability=f"{gpu.compute_capability:.1f}" if gpu.compute_capability else None,
    )
    # Left unknown, the total comes from the catalogue, together with its spread between drivers.
    if not gpu.nvml_name:
        card = card.model_copy(update={"total_bytes": gpu.total_bytes, "reserved_bytes": 0})
    return Machine(
        devices=tuple(
            card.model_copy(update={"uuid": f"GPU-{index}", "visible_as": str(index)})
            for index in range(count or default_count)
        )
    )

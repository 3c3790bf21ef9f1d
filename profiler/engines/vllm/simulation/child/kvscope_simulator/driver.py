"""Answers for the NVIDIA driver: `torch.cuda`, NVML and CUDA's virtual memory calls."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from .allocator import MIB
from .gpu import DEVICE_COUNT, gpu
from .imports import after_import, do_nothing
from .tensors import unallocated_tensor

_WITHOUT_EFFECT = (
    "_lazy_init",
    "init",
    "synchronize",
    "set_stream",
    "manual_seed",
    "manual_seed_all",
    "empty_host_cache",
    "set_per_process_memory_fraction",
    "set_sync_debug_mode",
    "current_blas_handle",
)
_CONTEXTS = ("Stream", "Event", "MemPool", "stream", "device", "device_index", "use_mem_pool")


class Finished(nullcontext[Any]):
    """A stream, an event, a device guard or a pending transfer. Its work is always done."""

    cuda_stream = stream_id = device_index = 0
    wait = wait_stream = wait_event = record = synchronize = do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    @property
    def device(self) -> Any:
        return torch.device("cuda", gpu.index)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def query(self) -> bool:
        return True

    is_completed = query

    def record_event(self, event: Any = None) -> Any:
        return event or Finished()

    def elapsed_time(self, other: Any) -> float:
        return 1.0


class _CpuGenerator(torch._C.Generator):  # type: ignore[misc]
    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator("cpu")


def patch_torch_cuda() -> None:
    """Replace every function of `torch.cuda` and `torch.accelerator` that would ask the driver."""
    stream, allocator = Finished(), gpu.allocator
    values: dict[str, Callable[[], Any]] = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_is_compiled": lambda: True,
        "is_bf16_supported": lambda: gpu.sm >= 80,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: DEVICE_COUNT,
        "_device_count_nvml": lambda: DEVICE_COUNT,
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device": lambda: gpu.index,
        "current_device_index": lambda: gpu.index,
        "current_stream": lambda: stream,
        "default_stream": lambda: stream,
        "graph_pool_handle": lambda: (0, 1),
        "get_device_properties": _properties,
        "get_device_name": lambda: gpu.name,
        "get_device_capability": lambda: gpu.capability,
        "mem_get_info": lambda: (gpu.free_bytes, gpu.total_bytes),
        "get_memory_info": lambda: (gpu.free_bytes, gpu.total_bytes),
        "memory_stats": _memory_stats,
        "memory_allocated": lambda: allocator.allocated_bytes,
        "max_memory_allocated": lambda: allocator.peak_bytes,
        "memory_reserved": lambda: allocator.reserved_bytes,
        "max_memory_reserved": lambda: allocator.reserved_bytes,
        "reset_peak_memory_stats": allocator.reset_peak,
        "empty_cache": allocator.empty_cache,
    }
    answers: dict[str, Any] = {name: _for_any_device(value) for name, value in values.items()}
    answers |= dict.fromkeys(_WITHOUT_EFFECT, do_nothing) | dict.fromkeys(_CONTEXTS, Finished)
    answers |= dict.fromkeys(("set_device", "set_device_index"), _select_device)
    for name, answer in answers.items():
        for module in (torch.cuda, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, answer)
    torch.Event = torch.Stream = Finished
    torch.Generator = _CpuGenerator
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda.memory.get_allocator_backend = lambda: "native"
    torch._C._accelerator_setAllocatorSettings = allocator.configure
    torch._C._accelerator_getAllocatorSettings = lambda: ""


def _for_any_device(value: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: value()


def _select_device(device: Any) -> None:
    gpu.index = device if isinstance(device, int) else torch.device(device).index or 0


def _memory_stats() -> dict[str, int]:
    allocator = gpu.allocator
    return defaultdict(int) | {
        "allocated_bytes.all.current": allocator.allocated_bytes,
        "allocated_bytes.all.peak": allocator.peak_bytes,
        "reserved_bytes.all.current": allocator.reserved_bytes,
        "reserved_bytes.all.peak": allocator.reserved_bytes,
    }


def _properties() -> SimpleNamespace:
    return SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.total_bytes,
        multi_processor_count=gpu.multiprocessors,
        shared_memory_per_block_optin=gpu.shared_memory_bytes,
        shared_memory_per_multiprocessor=gpu.shared_memory_bytes + 1024,
        is_integrated=False,  # otherwise vLLM would take this host's memory for the GPU's
        uuid="0",
        gcnArchName="",
        warp_size=32,
        L2_cache_size=50 * MIB,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
    )


@after_import("vllm.third_party.pynvml")
def _answer_for_nvml(nvml: Any) -> None:
    """vLLM asks NVML which platform it is on, and picks its defaults by the GPU's name and size."""
    nvml.nvmlInit = nvml.nvmlShutdown = do_nothing
    nvml.nvmlDeviceGetCount = lambda: DEVICE_COUNT
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetName = lambda _: gpu.name
    nvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}"
    nvml.nvmlDeviceGetCudaComputeCapability = lambda _: gpu.capability
    nvml.nvmlDeviceGetMemoryInfo = lambda _: SimpleNamespace(
        total=gpu.total_bytes, free=gpu.free_bytes, used=gpu.total_bytes - gpu.free_bytes
    )
    nvml.nvmlDeviceGetP2PStatus = lambda *args: nvml.NVML_P2P_STATUS_OK
    nvml.nvmlSystemGetConfComputeState = lambda: SimpleNamespace(ccFeature=0)


class _VirtualMemory:
    """A handle is the size of its allocation. Mapping and access rights have no effect."""

    def granularity(self, *args: Any) -> int:
        return 2 * MIB

    def reserve(self, size: int) -> int:
        return 2**40

    def create(self, size: int, *args: Any) -> int:
        gpu.take_outside_torch(size)
        return size

    def release(self, handle: int) -> None:
        gpu.non_torch_bytes -= handle

    def __getattr__(self, name: str) -> Callable[..., None]:
        return do_nothing


@after_import("vllm.utils.vmm_driver")
def _answer_for_virtual_memory(module: Any) -> None:
    """The extensible KV cache of 0.34 and later maps its pages through the driver, not torch."""
    module.get_vmm_driver = _VirtualMemory
    module.vmm_unavailable_reason = do_nothing


@after_import("vllm.utils.extensible_tensor")
def _make_tensors_over_virtual_memory(module: Any) -> None:
    """The address that `reserve` gave is not real, so the tensor gets address space of its own."""
    module.uint8_tensor_from_ptr = lambda pointer, size, device: unallocated_tensor(
        torch.empty(size, dtype=torch.uint8, device="meta")
    )

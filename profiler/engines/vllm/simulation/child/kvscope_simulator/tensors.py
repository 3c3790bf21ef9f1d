"""Tensors that hold no data, and that say they are on a CUDA device."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .gpu import gpu
from .imports import do_nothing

LARGEST_COMPUTED = 2**16
"""An operation on up to this many elements really runs, so that indices and lengths are true."""
_MAP_NORESERVE = 0x4000
_TensorBase = torch._C.TensorBase
_real_device = _TensorBase.device.__get__
_shows_real_devices = False


def is_on_gpu(tensor: Any) -> bool:
    return torch._C._has_storage(tensor) and torch._C._storage_address(tensor) in gpu.storages


@contextmanager
def real_devices() -> Iterator[None]:
    """Inside an operator, torch's own code must see that the tensors are on the CPU."""
    global _shows_real_devices
    before, _shows_real_devices = _shows_real_devices, True
    try:
        yield
    finally:
        _shows_real_devices = before


class Layout:
    """A tensor's shape, strides and type."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride(), tensor.dtype

    def __repr__(self) -> str:
        return repr((tuple(self.shape), self.stride, self.dtype))

    def new_tensor(self) -> Any:
        """It reads as zeros. A large one takes address space, and no memory until it is touched."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        size = (1 + last) * self.dtype.itemsize if all(self.shape) else 0
        if size <= LARGEST_COMPUTED:
            data = torch.zeros(size, dtype=torch.uint8, device="cpu")
        else:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
            data = torch.frombuffer(mmap.mmap(-1, size, flags=flags), dtype=torch.uint8)
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(data.untyped_storage(), 0, self.shape, self.stride)


def unallocated_tensor(meta: Any) -> Any:
    """A tensor on the GPU, over memory that does not come from torch's allocator."""
    with _disable_current_modes():
        return gpu.hold(Layout(meta).new_tensor(), is_allocated=False)


def as_meta(tensor: Any) -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def map_all(change: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """Apply `change` to each `kind` in nested containers. It is far quicker than torch's pytree."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        changed = [map_all(change, each, kind) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    if isinstance(value, dict):
        return {key: map_all(change, each, kind) for key, each in value.items()}
    return value


def find_all(value: Any, kind: type = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    map_all(found.append, value, kind)
    return found


def patch_tensors() -> None:
    """Replace the methods that tell or change a tensor's device, which never reach an operator."""
    tensor = torch.Tensor
    tensor.device = property(
        lambda t: torch.device("cuda", gpu.index) if _says_cuda(t) else _real_device(t)
    )
    tensor.is_cuda = property(_says_cuda)
    tensor.is_cpu = property(lambda t: _real_device(t).type == "cpu" and not _says_cuda(t))
    tensor.get_device = lambda t: gpu.index if _says_cuda(t) else -1
    tensor.to = _to
    tensor.type_as = lambda t, other: t.to(other)
    tensor.cuda = lambda t, *args, **kwargs: t.to("cuda")
    tensor.cpu = lambda t, *args, **kwargs: t.to("cpu")
    tensor.pin_memory = lambda t, *args: t
    tensor.is_pinned = lambda t, *args: True
    tensor.record_stream = do_nothing
    torch.utils._device._device_constructors()  # its cached list must hold the originals
    torch.tensor, torch.as_tensor = _via_the_cpu(torch.tensor), _via_the_cpu(torch.as_tensor)
    tensor.new_tensor = lambda t, data, **options: torch.tensor(
        data, **{"dtype": t.dtype, "device": t.device} | options
    )


def _says_cuda(tensor: Any) -> bool:
    return not _shows_real_devices and is_on_gpu(tensor)


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """torch would skip a move to the CPU, where the tensor really is."""
    if _shows_real_devices:
        return _TensorBase.to(tensor, *args, **kwargs)
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    if args and isinstance(args[0], int):
        args = (f"cuda:{args[0]}", *args[1:])
    device, dtype, _, form = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or tensor.dtype, "memory_format": form or torch.preserve_format}
    if device is None or device.type == tensor.device.type:
        return _TensorBase.to(tensor, copy=copy, **options)
    return torch.ops.aten._to_copy.default(tensor, device=device, **options)


def _via_the_cpu(construct: Callable[..., Any]) -> Callable[..., Any]:
    """torch copies Python data to a device below the dispatcher, where it would need the driver."""

    def patched(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if _shows_real_devices:
            return construct(data, *args, device=device, **kwargs)
        if device is None and isinstance(data, torch.Tensor):
            return construct(data, *args, device=_real_device(data), **kwargs)
        target = _default_device() if device is None else device
        return construct(data, *args, device="cpu", **kwargs).to(target)

    return patched


def _default_device() -> Any:
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if hasattr(mode, "device")), "cpu")

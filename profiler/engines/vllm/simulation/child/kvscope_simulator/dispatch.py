"""Sees every torch operation, and runs those on the simulated GPU for their shapes alone."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .gpu import gpu
from .operators import ANSWERS, NAMESPACES, skip_kernel
from .tensors import LARGEST_COMPUTED, Layout, as_meta, find_all, is_on_gpu, map_all, real_devices

_aten = torch.ops.aten
_MATRIX_PRODUCTS = {_aten.mm, _aten.addmm, _aten.bmm, _aten._scaled_mm}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_python_bodies: dict[str, Callable[..., Any]] = {}


def patch_registration() -> None:
    """Remember the operators that are written in Python, to see their temporary tensors."""
    register = torch.library.Library.impl

    def impl(library: Any, name: Any, body: Any, dispatch_key: str = "", **options: Any) -> Any:
        is_for_gpu = (dispatch_key or library.dispatch_key) in ("CUDA", "CompositeExplicitAutograd")
        if is_for_gpu and isinstance(name, str) and library.ns != "aten":
            _python_bodies[f"{library.ns}::{name.rpartition('::')[2]}"] = body
        return register(library, name, body, dispatch_key, **options)

    torch.library.Library.impl = impl


def _python_body(name: str) -> Callable[..., Any] | None:
    definition = torch._library.custom_ops.OPDEFS.get(name)
    return definition._init_fn if definition else _python_bodies.get(name)


class _Operator(NamedTuple):
    name: str
    is_composite: bool
    """It is made of other operators, which then come here one by one."""
    is_view: bool
    written: list[tuple[int, str]]
    """The position and name of each argument that it changes in place."""


@cache
def _describe(op: Any) -> _Operator:
    name = op._schema.name.partition("::")[2]
    return _Operator(
        name,
        op.has_kernel_for_dispatch_key(_COMPOSITE) and name not in ANSWERS,
        op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket is _aten.set_,
        [
            (position, argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ],
    )


class SimulatedOperations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[tuple[Any, str], Any] = {}
        self._is_inside_gpu_composite = False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if op.namespace != "aten" and (body := _python_body(op._schema.name)):
            with self:
                return body(*args, **kwargs)
        inputs = find_all((args, kwargs))
        reads_gpu = any(map(is_on_gpu, inputs))
        writes_gpu = self._move_to_cpu(kwargs, reads_gpu)
        operator = _describe(op)
        with real_devices():
            if operator.is_composite and (writes_gpu or reads_gpu):
                return self._run_parts(op, args, kwargs, writes_gpu)
            if op.namespace in NAMESPACES or operator.name in ANSWERS:
                return skip_kernel(op, operator.name, args, kwargs)
            if op.namespace == "c10d" and reads_gpu:
                return _skip_collective(op, args, kwargs)
            # Large buffers of zeros on the host, too, should take no memory until they are used.
            is_simulated = writes_gpu or reads_gpu or op is _aten.zeros.default
            if operator.is_view or not is_simulated or _is_meta(inputs, kwargs):
                return op(*args, **kwargs)
            if op.overloadpacket in _MATRIX_PRODUCTS:
                gpu.take_blas_workspace()
            is_small = all(tensor.numel() <= LARGEST_COMPUTED for tensor in inputs)
            if operator.written:
                return _run_in_place(op, is_small, args, kwargs)
            result = self._run(op, is_small, args, kwargs)
            return map_all(gpu.hold, result) if writes_gpu else result

    def _move_to_cpu(self, kwargs: dict[str, Any], reads_gpu: bool) -> bool:
        """Return whether the result was meant for the GPU."""
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None:
            return reads_gpu or self._is_inside_gpu_composite
        if device.type == "cuda":
            kwargs["device"] = torch.device("cpu")
            return True
        return device.type == "cpu" and self._is_inside_gpu_composite

    def _run_parts(self, op: Any, args: Sequence[Any], kwargs: Any, writes_gpu: bool) -> Any:
        before, self._is_inside_gpu_composite = self._is_inside_gpu_composite, writes_gpu
        try:
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            self._is_inside_gpu_composite = before

    def _run(self, op: Any, is_small: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layouts = self._result_layouts(op, args, kwargs)
        if layouts is None:
            return op(*args, **kwargs)
        is_small &= all(n.shape.numel() <= LARGEST_COMPUTED for n in find_all(layouts, Layout))
        if is_small and "empty" not in op.__name__:  # an empty tensor must read as zeros
            with suppress(RuntimeError, IndexError):  # the CPU has no kernel for this type
                return op(*args, **kwargs)
        return map_all(Layout.new_tensor, layouts, Layout)

    def _result_layouts(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """None if the shape depends on the data. It is cached, since every layer asks the same."""
        key = op, repr(map_all(Layout, (args, kwargs)))
        if key not in self._layouts:
            options = map_all(as_meta, kwargs) | ({"device": "meta"} if "device" in kwargs else {})
            try:
                self._layouts[key] = map_all(Layout, op(*map_all(as_meta, args), **options))
            except RuntimeError:
                self._layouts[key] = None
        return self._layouts[key]


def _is_meta(inputs: list[Any], kwargs: dict[str, Any]) -> bool:
    """vLLM builds some layers on the meta device, and they must stay there."""
    device = kwargs.get("device")
    return any(tensor.is_meta for tensor in inputs) if device is None else device.type == "meta"


def _run_in_place(op: Any, is_small: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    targets = [args[n] if n < len(args) else kwargs.get(name) for n, name in _describe(op).written]
    is_small &= not any(map(_is_part_of_a_large_array, find_all(targets)))
    if is_small or op.overloadpacket is _aten.resize_:
        with suppress(RuntimeError, IndexError):  # a skipped kernel left indices that are not true
            return op(*args, **kwargs)
    count = len(op._schema.returns)
    return None if count == 0 else targets[0] if count == 1 else tuple(targets)


def _is_part_of_a_large_array(tensor: Any) -> bool:
    """Writing weights or scales piece by piece would fill the host's memory. Indices are kept."""
    is_large = tensor.untyped_storage().nbytes() > LARGEST_COMPUTED * tensor.element_size()
    return is_large and tensor.dtype not in (torch.int32, torch.int64, torch.bool)


def _skip_collective(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch's fake process group would copy real bytes."""
    if op._schema.name == "c10d::allgather_":
        return args[0], None
    return op(*map_all(lambda tensor: tensor.new_empty(0), args), **kwargs)

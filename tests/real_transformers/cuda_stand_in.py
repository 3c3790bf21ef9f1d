"""Lets the child's CUDA path run on a CPU. It runs in the engine's Python, and its sizes are fake.

What is real is the model's step: a capture fails here on the operations that would fail it there.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

GRAPH_BYTES = 1000
_WAITS_FOR_THE_GPU = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select")


class Device(str):
    """It is `cuda` to the child, and the CPU to torch."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other == "cuda"


class _Capturing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in _WAITS_FOR_THE_GPU or (name == "lift_fresh" and args[0].ndim):
            raise RuntimeError(f"{name} is not permitted when stream is capturing")
        return operator(*args, **kwargs or {})


def torch_with_cuda(room_for_graphs):
    captured = []

    @contextmanager
    def graph(graph, pool, stream):
        if len(captured) == room_for_graphs:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True), _Capturing():
            yield
        captured.append(graph)

    cuda = mock.create_autospec(torch.cuda, graph=graph)  # checks every call's arguments
    cuda.mem_get_info = lambda: (2**30 - GRAPH_BYTES * len(captured), 2**31)
    cuda.stream = lambda _: mock.MagicMock()
    for name in ("allocated", "reserved"):
        setattr(cuda, f"memory_{name}", int)
        setattr(cuda, f"max_memory_{name}", int)
    return type("Torch", (), {"cuda": cuda, "__getattr__": lambda _, name: getattr(torch, name)})()

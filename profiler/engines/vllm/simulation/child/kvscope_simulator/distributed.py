"""The other ranks. Each pipeline stage is a process, whose first rank stands for all of its own."""

from importlib import import_module
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist

from .allocator import MIB, round_up
from .driver import Finished
from .gpu import gpu
from .imports import after_import, do_nothing
from .tensors import is_on_gpu, unallocated_tensor

inboxes: dict[int, Any] = {}
"""The queue of each pipeline stage, by its rank."""

_SKIPPED = ("barrier", "broadcast", "broadcast_object_list", "all_gather", "all_gather_into_tensor")


def patch_torch_distributed() -> None:
    """Replace NCCL and Gloo, which would wait for ranks that do not exist, with a fake group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda *args, world_size, rank, **kwargs: init(
        "fake", store=FakeStore(), world_size=world_size, rank=rank
    )
    dist.new_group = lambda ranks=None, *args, **kwargs: new_group(ranks, backend="fake")
    dist.send = dist.isend = _send
    dist.recv = dist.irecv = _receive
    dist.all_reduce, dist.all_gather_object = _all_reduce, _all_gather_object
    for name in _SKIPPED:
        setattr(dist, name, Finished)
    symmetric = import_module("torch.distributed._symmetric_memory")
    symmetric.empty, symmetric.rendezvous = _symmetric_tensor, _SymmetricHandle  # type: ignore[attr-defined]


def _symmetric_tensor(*shape: Any, dtype: Any = None, device: Any = None) -> Any:
    """Memory that other ranks can write to comes from the driver, and not from torch's cache."""
    meta = torch.empty(*shape, dtype=dtype, device="meta")
    gpu.take_outside_torch(round_up(meta.nbytes, 2 * MIB))
    return unallocated_tensor(meta)


class _SymmetricHandle:
    """Every rank's buffer is this rank's."""

    multicast_ptr = 0
    barrier = do_nothing

    def __init__(self, tensor: Any, group: Any) -> None:
        self._tensor = tensor

    def get_buffer(self, *args: Any) -> Any:
        return self._tensor


def _all_reduce(tensor: Any, op: Any = None, group: Any = None, **kwargs: Any) -> None:
    """Data-parallel ranks agree on a batch by each filling in a column. All answer as this one."""
    size = dist.get_world_size(group)
    if tensor.dtype == torch.int32 and tensor.ndim == 2 and tensor.shape[1] == size:
        tensor.copy_(tensor[:, [dist.get_rank(group)]].expand_as(tensor).clone())


def _all_gather_object(gathered: list[Any], value: Any, group: Any = None) -> None:
    gathered[:] = [value] * len(gathered)


def _send(tensor: Any, dst: int, **kwargs: Any) -> Finished:
    """Stages tell each other, in host memory, which shapes to expect. Nothing else need travel."""
    if not is_on_gpu(tensor):
        inboxes[dst].put(tensor.numpy())
    return Finished()


def release_waiting_stages() -> None:
    """After a forward pass has failed here, make it fail in the stages that wait for this one."""
    for rank, inbox in inboxes.items():
        if rank != dist.get_rank():
            inbox.put(None)


class _Received(int, Finished):
    """`recv` returns the sender's rank, and `irecv` something to wait for."""


def _receive(tensor: Any, src: int, **kwargs: Any) -> _Received:
    if not is_on_gpu(tensor):
        tensor.copy_(torch.from_numpy(inboxes[dist.get_rank()].get()))
    return _Received(src)


@after_import("vllm.distributed.device_communicators.pynccl")
def _skip_nccl(module: Any) -> None:
    """vLLM calls NCCL's library itself. Only the tensor that a reduction returns is allocated."""

    def join(self: Any, group: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        self.rank, self.world_size, self.group = group.rank(), group.size(), group
        self.available, self.disabled, self.device, self.nccl_version = True, False, device, 22800

    communicator = module.PyNcclCommunicator
    for name, method in list(vars(communicator).items()):
        if isinstance(method, FunctionType):
            setattr(communicator, name, do_nothing)
    communicator.__init__ = join
    communicator.all_reduce = lambda self, tensor, *args, **kwargs: torch.empty_like(tensor)


@after_import("vllm.distributed.parallel_state")
def _skip_shared_memory_checks(module: Any) -> None:
    """vLLM finds the ranks of one host, and reduces between them, through shared memory."""

    def all_reduce(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        _all_reduce(tensor, group=self.cpu_group)
        return tensor

    module.in_the_same_node_as = lambda group, source_rank=0: [True] * group.size()
    module.GroupCoordinator.cpu_all_reduce_ = all_reduce


@after_import("vllm.distributed.device_communicators.shm_broadcast")
def _skip_message_queues(module: Any) -> None:
    """A queue opens sockets, and waits until every rank has joined."""
    module.MessageQueue.create_from_process_group = do_nothing

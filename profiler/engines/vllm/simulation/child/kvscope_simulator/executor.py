"""Replaces vLLM's executor: one process for each pipeline stage, in place of one for each rank."""

import multiprocessing
import os
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from vllm.v1.executor.uniproc_executor import UniProcExecutor

from .distributed import inboxes
from .gpu import gpu
from .stage import Stage, describe


class SimulatedExecutor(UniProcExecutor):  # type: ignore[misc]
    """vLLM makes it from the config alone, so what else it needs is set on the class."""

    supports_pp = True
    overheads: ClassVar[list[dict[str, int]]]
    """For each pipeline stage."""
    captures_graphs: ClassVar[bool]
    loaded: ClassVar["SimulatedExecutor | None"] = None
    """The instance, once the first stage has its weights."""

    def _init_executor(self) -> None:
        parallel = self.vllm_config.parallel_config
        self.ranks_per_stage = parallel.world_size // parallel.pipeline_parallel_size
        self.answers: dict[str, list[Any]] = {}
        """The last answers to each method, by stage."""
        self._later_stages: list[Connection] = []
        for rank in range(0, parallel.world_size, self.ranks_per_stage):
            inboxes[rank] = multiprocessing.SimpleQueue()
        for index in range(1, parallel.pipeline_parallel_size):
            self._fork_stage(index)
        self._load(0)
        SimulatedExecutor.loaded = self

    def _distributed_args(self) -> tuple[str, int, int]:
        return "tcp://127.0.0.1:1", self._rank, self._rank  # the fake group ignores the address

    def _load(self, index: int) -> None:
        self._rank = index * self.ranks_per_stage
        gpu.non_torch_bytes = self.overheads[index]["context"]
        super()._init_executor()
        wrapper = self.driver_worker
        wrapper.global_rank = wrapper.rpc_rank = self._rank  # it picks this rank's KV config
        self._stage = Stage(wrapper.worker, self.overheads[index], self.captures_graphs)

    def _fork_stage(self, index: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        if os.fork():
            theirs.close()
            self._later_stages.append(ours)
            return
        try:
            for connection in (ours, *self._later_stages):
                connection.close()
            self._load(index)
            while True:
                theirs.send(self._call(*theirs.recv()))
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _call(self, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An error is returned, so that every stage answers before it is raised."""
        try:
            if isinstance(method, str) and hasattr(Stage, method):
                return getattr(self._stage, method)(*args, **kwargs)
            if method in ("initialize_from_config", "extend_kv_cache"):
                gpu.step = "kv_allocation"
            return super().collective_rpc(method, args=args, kwargs=kwargs)[0]
        except Exception as error:
            if not self._rank:
                return error
            traceback.print_exc()
            return RuntimeError(describe(error))  # the error itself may not survive pickling

    def collective_rpc(
        self,
        method: Any,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> list[Any]:
        call = method, args, kwargs or {}
        for connection in self._later_stages:
            connection.send(call)
        answers = [self._call(*call), *(each.recv() for each in self._later_stages)]
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        self.answers[method] = answers
        return [answer for answer in answers for _ in range(self.ranks_per_stage)]

    def shutdown(self) -> None:
        """The process ends without it, and the readings need the worker after a failure."""

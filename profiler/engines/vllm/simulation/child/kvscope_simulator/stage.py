"""The worker of one pipeline stage, with the memory that cannot be simulated added to its steps."""

import gc
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .distributed import release_waiting_stages
from .gpu import gpu
from .imports import do_nothing

_WARMUP_FUNCTIONS = ("warmup_kernels", "run_kv_cache_sizing_warmup")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


class Stage:
    def __init__(self, worker: Any, overheads: dict[str, int], captures_graphs: bool) -> None:
        """`worker` has loaded its weights. `overheads` are kvscope's figures for it, in bytes."""
        self._worker, self._runner = worker, worker.model_runner
        self._overheads = overheads
        self._captures_graphs = captures_graphs
        self._has_captured = False
        self._profile_run = self._runner.profile_run
        self.failed_steps: dict[str, str] = {}
        """The forward passes that could not run, each with its error."""
        self.simulated_peak_bytes = 0
        self._runner.profile_run = self._profile
        self._runner.capture_model = self._capture
        self._runner.profile_cudagraph_memory = lambda: overheads["graph_estimate"]

    def determine_available_memory(self) -> Any:
        gpu.step = "profile"
        gpu.take_outside_torch(self._overheads["non_torch"])
        compilation = self._worker.vllm_config.compilation_config
        mode = compilation.cudagraph_mode
        try:
            with self._graphs_as_asked():
                return self._worker.determine_available_memory()
        finally:
            compilation.cudagraph_mode = mode

    def compile_or_warm_up_model(self) -> Any:
        gpu.step = "warmup"
        gpu.take_outside_torch(self._overheads["warmup"])
        answers: list[Any] = []
        with self._graphs_as_asked():
            if not self.failed_steps:
                self._attempt(lambda: answers.append(self._worker.compile_or_warm_up_model()))
            if self.failed_steps:  # from 0.34 the pool is sized at the end of this call
                self._skip_forward_passes()
                answers.append(self._worker.compile_or_warm_up_model())
        return answers[0]

    def _profile(self, *args: Any, **kwargs: Any) -> None:
        """Replaces the profile run, to add a cold compile's peak and an encoder that cannot run."""
        allocator = gpu.allocator
        before = allocator.allocated_bytes
        held = torch.empty(self._overheads["held_in_profile"], dtype=torch.uint8, device="cuda")
        self._attempt(lambda: self._profile_run(*args, **kwargs))
        self.simulated_peak_bytes = allocator.peak_bytes - before
        del held
        least = self._overheads["activation" if self.failed_steps else "least_activation"]
        gpu.take_briefly(least - (allocator.allocated_bytes - before))
        if self._captures_graphs:  # 0.20 to 0.33 estimate the graphs only if a mode is set
            compilation = self._worker.vllm_config.compilation_config
            compilation.cudagraph_mode = type(compilation.cudagraph_mode).PIECEWISE

    def _capture(self, *args: Any, **kwargs: Any) -> int:
        """Replaces graph capture, which needs the driver, with its calibrated size."""
        if not self._has_captured:
            self._has_captured, gpu.step = True, "graph_capture"
            gpu.allocator.empty_cache()
            gpu.take_outside_torch(self._overheads["graphs"])
            gpu.step = "warmup"
        return self._overheads["graphs"]

    @contextmanager
    def _graphs_as_asked(self) -> Iterator[None]:
        """The model runs eagerly here, but the worker must count graphs as it would on a GPU."""
        self._worker.model_config.enforce_eager = not self._captures_graphs
        try:
            yield
        finally:
            self._worker.model_config.enforce_eager = True

    def _attempt(self, run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:
            self.failed_steps[gpu.step] = describe(error)
            # As an error, it would make the log read as that of a failed start.
            logging.getLogger("vllm.simulation").warning("%s", traceback.format_exc())
            release_waiting_stages()
        gc.collect()  # the traceback's frames held the pass's tensors

    def _skip_forward_passes(self) -> None:
        runner, module = self._runner, sys.modules[type(self._worker).__module__]
        runner._dummy_run = lambda *args, **kwargs: (torch.empty(0), torch.empty(0))
        runner._dummy_sampler_run = runner._dummy_pooler_run = do_nothing
        for name in _WARMUP_FUNCTIONS:
            setattr(module, name, do_nothing)

    def readings(self) -> dict[str, Any]:
        layers = self._worker.vllm_config.compilation_config.static_forward_context.values()
        backends = (each.get_attn_backend() for each in layers if hasattr(each, "get_attn_backend"))
        return {
            "probe": self._worker.kvscope_probe(),
            "attention_backends": sorted({each.get_name() for each in backends}),
            "simulated_peak_bytes": self.simulated_peak_bytes,
            "failed_steps": self.failed_steps,
            "out_of_memory": gpu.out_of_memory,
        }

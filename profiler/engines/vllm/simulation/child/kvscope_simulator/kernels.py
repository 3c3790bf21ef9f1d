"""Kernels that would be compiled or downloaded at run time. The Python around them still runs."""

import os
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch

from .gpu import gpu
from .imports import after_import, do_nothing

# CuTe would ask the driver what to compile for. From Hopper on, its name for that ends in "a".
os.environ["CUTE_DSL_ARCH"] = f"sm_{gpu.sm}{'a' * (gpu.sm >= 90)}"


class _SkippedLibrary:
    """Stands for a compiled library, or for one kernel. Every call does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def build_and_load(self, *args: Any, **kwargs: Any) -> Self:
        return self

    init = build_and_load
    __call__ = do_nothing

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if re.search("plan|paths", name) and "size" not in name:
            return lambda *args, **kwargs: []
        return (lambda *args, **kwargs: 0) if "size" in name else do_nothing

    __getitem__ = __getattr__


@after_import("triton")
def _skip_triton(triton: Any) -> None:
    """A launch would compile and tune the kernel, and Triton's driver would compile a C module."""
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget
    from triton.runtime import autotuner, driver, jit

    jit.JITFunction.run = autotuner.Autotuner.run = autotuner.Heuristics.run = do_nothing
    autotuner.Autotuner.best_config = property(lambda tuner: tuner.configs[0])
    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    properties = {
        "max_shared_mem": gpu.shared_memory_bytes,
        "multiprocessor_count": gpu.multiprocessors,
    }
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", gpu.sm, 32),
            get_current_device=lambda: gpu.index,
            get_active_torch_device=lambda: torch.device("cuda", gpu.index),
            get_benchmarker=do_nothing,
            utils=SimpleNamespace(get_device_properties=lambda _: properties),
        )
    )


@after_import("flashinfer.jit.*")
def _skip_flashinfer(module: Any) -> None:
    """FlashInfer builds each library with nvcc, or downloads it, when it is first used."""
    for name in vars(module):
        if re.fullmatch(r"gen_\w+_module\w*", name):
            setattr(module, name, _SkippedLibrary)
        elif name in ("download_file", "setup_cubin_loader"):
            setattr(module, name, do_nothing)
        elif name == "JitSpec":
            module.JitSpec.build_and_load = _SkippedLibrary


@after_import("flashinfer.sampling")
def _skip_flashinfer_seed(sampling: Any) -> None:
    """It reads the state of a CUDA generator."""
    sampling.get_seed_and_offset = lambda *args, **kwargs: (0, 0)


@after_import("cutlass.cute")
def _skip_cute(cute: Any) -> None:
    """`cute.compile` is called either directly, or after options in square brackets."""

    class Compile:
        __call__ = staticmethod(_SkippedLibrary)
        __getitem__ = staticmethod(lambda options: _SkippedLibrary)

    cute.compile = Compile()


@after_import("vllm.third_party.fmha_sm100.jit")
def _skip_sparse_attention(jit: Any) -> None:
    """vLLM builds these attention kernels for Blackwell with nvcc when they are first used."""
    jit._load_module = jit.get_fmha_variant = _SkippedLibrary


@after_import("tilelang")
def _skip_tilelang(tilelang: Any) -> None:
    """`jit` decorates a kernel, with or without options. vLLM's kernels write into arguments."""
    tilelang.jit = lambda kernel=None, **options: _SkippedLibrary() if kernel else _SkippedLibrary


@after_import("vllm.v1.worker.gpu_worker")
def _skip_kernel_warmup(worker: Any) -> None:
    """It only compiles and tunes kernels."""
    worker.kernel_warmup = do_nothing

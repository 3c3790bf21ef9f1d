"""vLLM's compiled operators. Their binaries need the driver, so they are read and never loaded."""

import mmap
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .allocator import round_up
from .gpu import gpu
from .imports import do_nothing
from .tensors import Layout, as_meta, map_all

NAMESPACES: set[str] = set()
"""Those whose operators are compiled."""

_SCHEMA = re.compile(rb"\0([\w.]+\([ -~]*\) *-> *[ -~]+)(?=\0)")
_ALSO_IN_THE_MAIN_BINARY = ("_C_cache_ops", "_C_cuda_utils", "_C_custom_ar")
_libraries: list[Any] = []
"""torch drops a library's operators when nothing refers to it."""


def _meta(*shape: int, dtype: Any) -> Any:
    return torch.empty(shape, dtype=dtype, device="meta")


def _attention(query: Any, value: Any, out: Any = None) -> Any:
    return _meta(*query.shape[:-1], value.shape[-1], dtype=query.dtype) if out is None else out


def _log_sum_exp(query: Any) -> Any:
    return _meta(query.shape[-2], query.shape[0], dtype=torch.float32)


def _latent_decode(query: Any, width: int, metadata: Any, splits: Any, out: Any = None) -> Any:
    batch, tokens, heads = query.shape[:3]
    out = _meta(batch, tokens, heads, width, dtype=torch.bfloat16) if out is None else out
    return out, _meta(batch, heads, tokens, dtype=torch.float32), metadata, splits


def _sparse_prefill(query: Any, width: int, out: Any) -> list[Any]:
    out = _meta(*query.shape[:2], width, dtype=query.dtype) if out is None else out
    return [out, *(_meta(*query.shape[:2], dtype=torch.float32) for _ in range(2))]


def _deep_gemm_scales(sf: Any, mn: int, k: int, recipe: Any, *options: Any) -> Any:
    """From Blackwell on, DeepGEMM keeps one byte for each scale of each row, packed in fours."""
    keeps_floats = any(options[2:3])
    if gpu.sm < 100 or keeps_floats or sf.dtype != torch.float32:
        return sf
    return _meta(*sf.shape[:-2], mn, round_up(sf.shape[-1], 4) // 4, dtype=torch.int32)


ANSWERS: dict[str, Callable[..., Any]] = {
    # Questions about the GPU
    "cutlass_scaled_mm_supports_fp8": lambda sm: sm >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda sm: sm >= 90,
    "cutlass_scaled_mm_supports_fp4": lambda sm: sm >= 100,
    "cutlass_group_gemm_supported": lambda sm: sm >= 90,
    "mxfp4_experts_quant_supported": lambda sm: sm >= 100,
    "moe_permute_unpermute_supported": lambda: True,
    "get_max_shared_memory_per_block_device_attribute": lambda _: gpu.shared_memory_bytes,
    "machete_supported_schedules": lambda *args, **kwargs: [],
    # DeepGEMM
    "get_num_sms": lambda: gpu.multiprocessors,
    "get_mk_alignment_for_contiguous_layout": lambda: 128,
    "get_theoretical_mk_alignment_for_contiguous_layout": lambda *args: 128,
    "get_tma_aligned_size": lambda size, element: round_up(size, 16 // element),
    "transform_sf_into_required_layout": _deep_gemm_scales,
    "get_mn_major_tma_aligned_tensor": lambda scales: scales,
    "fp8_fp4_mqa_logits": lambda q, q_scales, kv, *args: _meta(
        len(q), args[4] or len(kv), dtype=torch.float32
    ),
    "fp8_fp4_paged_mqa_logits": lambda q, *args: _meta(
        q.shape[0] * q.shape[1], args[6], dtype=torch.float32
    ),
    "get_paged_mqa_logits_metadata": lambda lengths, block, sms, *args: _meta(
        sms + 1, 2, dtype=torch.int32
    ),
    # FlashMLA
    "dense_decode_fwd": lambda q, cache, width, *args: _latent_decode(q, width, *args[4:7]),
    "sparse_decode_fwd": lambda q, *args: _latent_decode(q, args[9], *args[4:6], *args[11:12]),
    "sparse_prefill_fwd": lambda q, kv, indices, scale, width, *args: _sparse_prefill(
        q, width, args[2]
    ),
    # FlashAttention
    "scaled_dot_product_attention": lambda q, k, v, *args, **kwargs: _attention(q, v),
    "varlen_fwd": lambda q, k, v, out, *args: [_attention(q, v, out), _log_sum_exp(q)],
    "fwd": lambda q, k, v, new_k, new_v, qv, out, *args: [
        _attention(q, v, out),
        _log_sum_exp(q),
        _meta(0, dtype=q.dtype),
        _meta(0, dtype=q.dtype),
    ],
    "get_scheduler_metadata": lambda batch, *args: _meta(1 + 4 * batch, dtype=torch.int32),
    # Others
    "moe_wna16_marlin_gemm": lambda activations, out, *args: out,  # its shape function is outdated
    "weak_ref_tensor": lambda tensor: tensor,
    "permute_cols": lambda tensor, _: _meta(*tensor.shape, dtype=tensor.dtype),
}
"""By name, for the operators that return something and have no shape function in vLLM.

An answer gets meta tensors, and returns meta tensors or some of those that it got.
"""


def skip_kernel(op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Allocate what a compiled operator returns. What it allocates inside is not seen."""
    if name == "get_cuda_view_from_cpu_tensor":
        return _view_of_host_memory(args[0])
    if not op._schema.returns:
        return None
    given: dict[int, tuple[Any, Any]] = {}

    def to_meta(tensor: Any) -> Any:
        meta = as_meta(tensor)
        given[id(meta)] = meta, tensor
        return meta

    def from_meta(meta: Any) -> Any:
        return given[id(meta)][1] if id(meta) in given else gpu.hold(Layout(meta).new_tensor())

    answer = ANSWERS.get(name, op)(*map_all(to_meta, args), **map_all(to_meta, kwargs))
    return map_all(from_meta, answer)


def _view_of_host_memory(tensor: Any) -> Any:
    """The same bytes under another storage, which is on the GPU and takes none of its memory."""
    data = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    view = torch.empty(0, dtype=tensor.dtype).set_(
        torch.from_numpy(data).untyped_storage(),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )
    return gpu.hold(view, is_allocated=False)


def patch_binaries() -> None:
    """Replace the import of vLLM's extension modules, and the loading of DeepGEMM's library."""
    sys.meta_path.insert(0, _BinaryReader())
    load = torch.ops.load_library
    torch.ops.load_library = lambda path: (
        _define_operators(Path(path), "deep_gemm") if "deep_gemm" in str(path) else load(path)
    )


class _BinaryReader(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not re.fullmatch(r"vllm\.(.*\.)?\w*_C(_\w+)?", name):
            return None
        found = PathFinder.find_spec(name, path)
        origin = found.origin if found else None
        return ModuleSpec(name, self, origin=origin) if origin and origin.endswith(".so") else None

    def exec_module(self, module: Any) -> None:
        namespace = module.__name__.rpartition(".")[2].removesuffix("_stable_libtorch")
        _define_operators(Path(module.__spec__.origin), namespace)


def _define_operators(binary: Path, namespace: str) -> None:
    schemas = sorted(_schemas_in(binary))
    for name in (namespace, *(_ALSO_IN_THE_MAIN_BINARY if namespace == "_C" else ())):
        NAMESPACES.add(name)
        _libraries.append(library := torch.library.Library(name, "FRAGMENT"))
        for schema in schemas:
            with suppress(RuntimeError, IndexError, ValueError):  # text that only looks like one
                op = library.define(schema)
                if "Tensor" not in schema:  # vLLM calls these while it is imported
                    other = _no_workspace if "workspace_size" in op else do_nothing
                    library.impl(op, ANSWERS.get(op, other), "CompositeExplicitAutograd")


def _no_workspace(*args: Any) -> int:
    return 0


def _schemas_in(binary: Path) -> set[str]:
    """An operator's schema is a C string in the binary, such as `f(Tensor x) -> Tensor`."""
    with binary.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        starts = [data.rfind(b"\0", 0, arrow.start()) for arrow in re.finditer(rb"\) *-> ", data)]
        found = (_SCHEMA.match(data, start) for start in starts)
        return {match[1].decode() for match in found if match}

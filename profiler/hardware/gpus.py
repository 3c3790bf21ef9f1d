"""From a GPU's name, as people write it, to the memory that CUDA sees on it.

The totals in `gpus.csv` are those that PyTorch reports in public logs, and the compute capabilities
are from the gpuhunt project's list. docs/planning.md credits the rates. An empty cell is unknown.
"""

import csv
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from profiler.core.errors import InputError, did_you_mean
from profiler.core.units import GIB, parse_bytes

_FILLER = frozenset({"nvidia", "geforce", "tesla", "rtx", "gpu", "edition", "blackwell"})
_SIZE_OR_WORD = re.compile(r"\b(\d+) ?gi?b?\b|(sxm)\d?|(\b[a-z]\d+[a-z]?\b|hbm\w+|[a-z]+|\d+)")
_SIZE = re.compile(r"[\d.]+ ?[mgt]i?b?", re.I)
_UNIFIED_MEMORY_CAPABILITY = 12.1
"""Only the GB10 of a DGX Spark has it."""


class Gpu(NamedTuple):
    name: str
    total_bytes: int
    """What CUDA reports; 0 in the catalogue where nobody has published it."""
    total_spread_bytes: int = 0
    """How much more the same card shows under another driver."""
    compute_capability: float | None = None
    nvml_name: str = ""
    marketed_gb: int | None = None
    bandwidth_gb_s: float | None = None
    bf16_tflops: float | None = None
    fp16_tflops: float | None = None
    """Both are dense, on tensor cores."""

    @property
    def caveats(self) -> tuple[str, ...]:
        """What no prediction for this GPU can know."""
        if self.compute_capability != _UNIFIED_MEMORY_CAPABILITY:
            return ()
        return (
            f"The {self.name} shares its memory with the host, whose own use is not counted here. "
            "With gpu_memory_utilization near 1, expect a smaller pool or a failed start.",
        )


@cache
def catalogue() -> tuple[Gpu, ...]:
    with Path(__file__).with_name("gpus.csv").open(newline="", encoding="utf-8") as file:
        return tuple(map(_from_row, csv.DictReader(file)))


def _from_row(row: dict[str, str]) -> Gpu:
    least, most = (
        round(float(row[f"{end}_cuda_total_gib"] or 0) * GIB) for end in ("least", "most")
    )
    return Gpu(
        name=row["name"],
        total_bytes=least,
        total_spread_bytes=most - least,
        compute_capability=float(row["compute_capability"]),
        nvml_name=row["nvml_name"],
        marketed_gb=int(row["marketed_gb"]),
        bandwidth_gb_s=float(row["bandwidth_gb_s"] or 0) or None,
        bf16_tflops=float(row["bf16_tflops"] or 0) or None,
        fp16_tflops=float(row["fp16_tflops"] or 0) or None,
    )


@lru_cache(maxsize=256)
def find_gpu(name: str, total_bytes: int | None = None) -> Gpu:
    """`name` may be loose (`h100`, `A100-80GB`), NVML's, or a size (`24GiB`).

    With `total_bytes` any name will do, and the name only selects defaults and constants.
    """
    matches = _matches(name)
    if total_bytes is not None:
        nearest = min(matches, key=lambda gpu: abs(gpu.total_bytes - total_bytes), default=None)
        if nearest and len({gpu.marketed_gb for gpu in matches}) > 1:
            matches = [gpu for gpu in matches if gpu.marketed_gb == nearest.marketed_gb]
        known = matches[0] if matches else Gpu(name, 0)
        return known._replace(total_bytes=total_bytes, total_spread_bytes=0)
    if not matches:
        return _by_size(name)
    same_card = [gpu for gpu in matches if gpu.marketed_gb == matches[0].marketed_gb]
    if len(same_card) < len(matches) and not _has_a_usual_form(matches):
        names = " or ".join(f"'{gpu.name}'" for gpu in matches)
        raise InputError(f"'{name}' comes in several sizes. Say which: {names}.")
    if not matches[0].total_bytes:
        raise InputError(
            f"The memory that CUDA sees on the {matches[0].name} has not been published. Give it "
            "with --gpu-total-bytes; torch.cuda.mem_get_info() shows it."
        )
    return matches[0]


def _has_a_usual_form(matches: list[Gpu]) -> bool:
    """A name with one SXM form means that form, as `h100` does."""
    return sum("SXM" in gpu.name for gpu in matches) == 1 and "SXM" in matches[0].name


def _by_size(text: str) -> Gpu:
    if _SIZE.fullmatch(text.strip()):
        try:
            if size := parse_bytes(text):
                return Gpu(f"{text.strip()} GPU", size)
        except ValueError:
            pass
    hint = did_you_mean(text.upper(), (gpu.name for gpu in catalogue()))
    raise InputError(
        f"Unknown GPU '{text}'. {hint} For any other, give the total that CUDA sees, as in 23.5GiB."
    )


def _words(name: str) -> frozenset[str]:
    text = re.sub(r"[-_]", " ", name.lower())
    found = (
        f"{size}gb" if size else form or word for size, form, word in _SIZE_OR_WORD.findall(text)
    )
    return frozenset(found) - _FILLER


@cache
def _words_of(gpu: Gpu) -> frozenset[str]:
    return _words(f"{gpu.name} {gpu.nvml_name} {gpu.marketed_gb}GB")


def _matches(name: str) -> list[Gpu]:
    asked = _words(name)
    if not any(word[-2:] != "gb" and re.search(r"\d\d|^[a-z]\d", word) for word in asked):
        return []  # no model number
    return [gpu for gpu in catalogue() if asked <= _words_of(gpu)]

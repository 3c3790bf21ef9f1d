"""From a GPU's name, as people write it, to the memory that CUDA sees on it.

docs/gpus.md credits the figures in `gpus.csv`. An empty cell is unknown.
"""

import csv
import re
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from profiler.core.errors import InputError
from profiler.core.units import GIB, parse_bytes

MOST_GPUS = 64

_COUNT_FIRST = re.compile(r"(?P<count>\d{1,9}) ?[x×*][ -]?(?P<name>.+)", re.I)
_COUNT_LAST = re.compile(r"(?P<name>.+?) ?(?<![gr]t)[x×*:] ?(?P<count>\d{1,2})", re.I)
_FILLER = frozenset({"nvidia", "geforce", "tesla", "rtx", "gpu", "edition", "blackwell"})
_WRITTEN_WITHOUT_A_SPACE = re.compile(
    r"(nvidia|rtx|sxm|pcie|nvl|dgx|ti(?![a-z])|(?<=\d{4})\d\d?gb)(?:(?<=sxm)\d(?!\d))?"
)
_SIZE_OR_WORD = re.compile(r"\b(\d+) ?gi?b?\b|(\b(?:g[bh]|[a-z])\d+[a-z]?\b|hbm\w+|[a-z]+|\d+)")
_MODEL = re.compile(r"(?:g[bh]|[a-z])\d+[a-z]?|\d{3,}|ti|ada|pro")
"""The words without which a name means another card."""
_NICKNAMES = {"spark": "gb10"}
_SIZE = re.compile(r"[\d.]+ ?(?:[mg]i?b?|ti?b)", re.I)
_ONLY_A_SIZE = re.compile(r"(?P<size>[\d.]+ ?(?:[kmg]i?|ti?(?=b))?b?)(?: GPU(?: \(.+\))?)?", re.I)
"""As a user gives it, or as `_of_size` names it."""
_LOG_ROUNDING_BYTES = 0.011 * GIB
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
    other_words: str = ""
    """Those that its name may also hold."""
    smaller_gb: int | None = None
    """Of another card that NVML gives the same name."""
    taken_for: str | None = None
    """For a card that is known only by its total, the one in the catalogue with that total."""

    @property
    def calibrated_as(self) -> str:
        """The name under which its fitted constants are kept."""
        return self.taken_for or self.name

    @property
    def shares_host_memory(self) -> bool:
        """The engine then takes the host's available memory for the GPU's free memory."""
        return self.compute_capability == _UNIFIED_MEMORY_CAPABILITY

    @property
    def caveats(self) -> tuple[str, ...]:
        """What no prediction for this GPU can know."""
        if not self.shares_host_memory:
            return ()
        return (
            f"The {self.calibrated_as} shares its memory with the host, so all that the host's "
            "processes use is lost to the engine. With gpu_memory_utilization above 0.9, expect "
            "a smaller pool or a failed start.",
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
        other_words=row["other_words"],
        smaller_gb=int(row["smaller_gb"] or 0) or None,
    )


def split_count(text: str) -> tuple[int | None, str]:
    """Split `8xh100` or `h100:8` into its count and its name. `h100` has no count."""
    text = text.strip()
    counted = _COUNT_FIRST.fullmatch(text) or _COUNT_LAST.fullmatch(text)
    if counted is None:
        return None, text
    if not 0 < int(counted["count"]) <= MOST_GPUS:
        raise InputError(f"--gpu {text}: give from 1 to {MOST_GPUS} GPUs.")
    return int(counted["count"]), counted["name"]


@lru_cache(maxsize=256)
def find_gpu(name: str, total_bytes: int | None = None) -> Gpu:
    """`name` may be loose (`h100`, `A100-80GB`), NVML's, or a size (`24GiB`). A count is skipped.

    With `total_bytes` any name will do, and the name only selects defaults and constants.
    """
    _, name = split_count(name)
    size = _ONLY_A_SIZE.fullmatch(name)
    matches = _matches(name)
    if total_bytes is not None:
        if size and not matches:
            return _of_size(size["size"], total_bytes)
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


def _of_size(size: str, total_bytes: int) -> Gpu:
    name = f"{total_bytes / GIB:.2f}GiB GPU" if size.isdigit() else f"{size.replace(' ', '')} GPU"
    card = _card_with_total(total_bytes)
    if card is None:
        return Gpu(name, total_bytes)
    # vLLM chooses its batch limits by the card's name, so the name holds that card's.
    return Gpu(
        f"{name} (taken for {card.name})",
        total_bytes,
        compute_capability=card.compute_capability,
        taken_for=card.name,
    )


def _card_with_total(total_bytes: int) -> Gpu | None:
    """None where it could as well be of another generation. Among equals, the first counts."""

    def gap(gpu: Gpu) -> float:
        published = gpu.total_bytes, gpu.total_bytes + gpu.total_spread_bytes
        return round(min(abs(total_bytes - each) for each in published) / GIB, 2)

    cards = [gpu for gpu in catalogue() if gpu.total_bytes]
    card = min(cards, key=gap)
    generations = {gpu.compute_capability for gpu in cards if gap(gpu) == gap(card)}
    above_least = total_bytes - card.total_bytes
    is_in_range = -_LOG_ROUNDING_BYTES < above_least < card.total_spread_bytes + _LOG_ROUNDING_BYTES
    is_marketed_size = total_bytes == (card.marketed_gb or 0) * GIB  # `12GiB` means any such card
    return card if is_in_range and len(generations) == 1 and not is_marketed_size else None


def _by_size(text: str) -> Gpu:
    if (size := _ONLY_A_SIZE.fullmatch(text)) and _SIZE.fullmatch(size["size"]):
        with suppress(ValueError):
            if total_bytes := parse_bytes(size["size"]):
                return _of_size(size["size"], total_bytes)
    hint = f" Did you mean '{meant.name}'?" if (meant := _misspelt(text)) else ""
    raise InputError(
        f"Unknown GPU '{text}'.{hint} For a card that the catalogue lacks, give the total that "
        "CUDA sees, as in 23.5GiB; torch.cuda.mem_get_info() shows it."
    )


def _misspelt(text: str) -> Gpu | None:
    """Only letters are corrected, since a card with a similar number is another card."""
    known = {word for gpu in catalogue() for word in _words_of(gpu) if word.isalpha()} | _FILLER
    corrected = (
        next(iter(get_close_matches(word, known, 1, 0.7)), word) if word.isalpha() else word
        for word in _words(text)
    )
    matches = _matches(" ".join(corrected))
    return matches[0] if len({gpu.marketed_gb for gpu in matches}) == 1 else None


def _words(name: str) -> frozenset[str]:
    text = _WRITTEN_WITHOUT_A_SPACE.sub(r" \1 ", re.sub(r"[-_]", " ", name.lower()))
    found = (f"{size}gb" if size else word for size, word in _SIZE_OR_WORD.findall(text))
    return frozenset(_NICKNAMES.get(word, word) for word in found) - _FILLER


@cache
def _words_of(gpu: Gpu) -> frozenset[str]:
    return _words(f"{gpu.name} {gpu.nvml_name} {gpu.marketed_gb}GB {gpu.other_words}")


@cache
def _model_of(gpu: Gpu) -> frozenset[str]:
    return frozenset(filter(_MODEL.fullmatch, _words(gpu.name)))


def _matches(name: str) -> list[Gpu]:
    asked = _words(name)
    if "6000" in asked and (asked & {"server", "workstation"} or "blackwell" in name.lower()):
        asked |= {"pro"}
    return [gpu for gpu in catalogue() if _model_of(gpu) <= asked <= _words_of(gpu)]

"""Splits a change in KV capacity into its causes.

The pool is the budget less what is charged to it, and capacity is the pool ÷ bytes per token. A
change in bytes is turned into tokens at the base's rate. What the new rate then does to the new
pool is `bytes_per_token`. Bytes are per device, so each counts once for every data-parallel
engine that both sides have; the engines that only one side has are `engines`.
"""

from math import inf
from typing import NamedTuple

from profiler.analysis.compare.capacity import (
    Capacity,
    count_is_capacity,
    counts_only_blocks,
)
from profiler.core.figures import POOL_COUNTS
from profiler.core.record import Record
from profiler.core.settings import FIXED_POOL_SETTINGS
from profiler.core.units import GIB
from profiler.engines.registry import accounting_of

CAUSES = (
    "budget",
    "weights",
    "activation",
    "non_torch",
    "cuda_graph",
    "bytes_per_token",
    "unexplained",
)
_PARTS_OF_WEIGHTS = ("drafter_weights", "lora")
"""These, `drafter_kv_cache` and `engines` are causes only where a side has them."""
LOG_STEP_BYTES = 0.01 * GIB
ROUNDING_BYTES = 1.5 * LOG_STEP_BYTES
"""More than one step of a logged figure's last digit, and less than two."""
_LARGEST_USUAL_BLOCK = 128
_GRANULE_SHARE = 0.002
"""An extensible pool is mapped in granules, and so is a little larger than its blocks."""


class Shifts(NamedTuple):
    sizes: dict[str, int]
    """By cause, the change in its own bytes."""
    unknown: tuple[str, ...] = ()
    """Causes that the evidence of one side or both does not show."""


class Split(NamedTuple):
    tokens: dict[str, int]
    """By cause. They sum to the change."""
    rates: tuple[float, float] | None = None
    """Bytes per token, where they changed, less any change that the drafter's layers made."""


def shifts_between(base: Record, new: Record) -> Shifts:
    if _fixed_pool(base) or _fixed_pool(new):
        old, now = base.figures.kv_cache_bytes, new.figures.kv_cache_bytes
        if _fixed_pool(base) == _fixed_pool(new) and "kv_cache_memory_bytes" in _fixed_pool(new):
            return Shifts({})
        return (
            Shifts({}, ("budget",)) if old is None or now is None else Shifts({"budget": now - old})
        )
    budgets = _budgets(base, new)
    sides = {
        "budget": budgets,
        **{
            cause: tuple(getattr(each.figures, f"{cause}_bytes") for each in (base, new))
            for cause in ("weights", "activation", "non_torch")
        },
        "cuda_graph": (_graph_charge(base, budgets[0]), _graph_charge(new, budgets[1])),
    }
    sizes = {
        cause: now - old for cause, (old, now) in sides.items() if not (old is None or now is None)
    }
    for cause in _PARTS_OF_WEIGHTS if "weights" in sizes else ():
        if any(parts := _known_parts(base, new, f"{cause}_bytes")):
            sizes[cause] = parts[1] - parts[0]
            sizes["weights"] -= sizes[cause]
    if _share(base) == _share(new) and base.gpu and base.gpu == new.gpu:
        sizes.setdefault("budget", 0)
    return Shifts(sizes, tuple(cause for cause in sides if cause not in sizes))


def _known_parts(base: Record, new: Record, figure: str) -> tuple[int, int]:
    """Unless both sides give a part, it stays in its whole."""
    old, now = (getattr(each.figures, figure) for each in (base, new))
    return (0, 0) if old is None or now is None else (old, now)


def split_change(base: Record, new: Record, old: Capacity, now: Capacity, shifts: Shifts) -> Split:
    tokens = dict.fromkeys(CAUSES, 0)
    kept = min(base.engine_count, new.engine_count)
    if added := new.engine_count - base.engine_count:
        larger, capacity = (new, now) if added > 0 else (base, old)
        tokens["engines"] = round(added * capacity.tokens / larger.engine_count)
    before, after = _of_limiting_engine(base, old), _of_limiting_engine(new, now)
    rates = _rates(base, new, before, after)
    if rates:
        for cause, size in shifts.sizes.items():
            tokens[cause] = round(kept * (size if cause == "budget" else -size) / rates[0])
        worth = kept * after.tokens / rates[0]
        if (drafter := _drafter_rate_change(base, new, rates)) and rates[0] != rates[1]:
            tokens["drafter_kv_cache"] = round(-drafter * worth)
            is_only_cause = abs((rates[1] - drafter) / rates[0] - 1) <= _GRANULE_SHARE
            rates = rates[0], rates[0] if is_only_cause else rates[1] - drafter
        tokens["bytes_per_token"] = round((rates[0] - rates[1]) * worth)
    tokens["unexplained"] = now.tokens - old.tokens - sum(tokens.values())
    return Split(tokens, rates if rates and rates[0] != rates[1] else None)


def _of_limiting_engine(record: Record, capacity: Capacity) -> Capacity:
    """The part of a server's capacity that goes with its bytes per device."""
    counts = ((getattr(record.figures, name), getattr(record.pool, name)) for name in POOL_COUNTS)
    share = next((own / whole for own, whole in counts if own and whole), 1 / record.engine_count)
    return Capacity(max(round(capacity.tokens * share), 1), capacity.resolution * share)


def _drafter_rate_change(base: Record, new: Record, rates: tuple[float, float]) -> float:
    """How many more of a token's bytes are in the drafter's layers."""
    parts = _known_parts(base, new, "drafter_kv_cache_bytes")
    old, now = (
        rate * part / (each.figures.kv_cache_bytes or inf)
        for each, rate, part in zip((base, new), rates, parts, strict=True)
    )
    return now - old


def _fixed_pool(record: Record) -> dict[str, object]:
    return {name: value for name in FIXED_POOL_SETTINGS if (value := record.setting(name))}


def _share(record: Record) -> float | None:
    """Of the device's total, as asked for or by that release's default."""
    if isinstance(asked := record.setting("gpu_memory_utilization"), int | float):
        return asked
    return accounting_of(record).default_utilization


def _budgets(base: Record, new: Record) -> tuple[int | None, int | None]:
    if base.figures.budget_bytes and new.figures.budget_bytes:
        return base.figures.budget_bytes, new.figures.budget_bytes
    return _budget(base, new), _budget(new, base)


def _budget(record: Record, other: Record) -> int | None:
    # A catalogue's total beside a measured one would show a change that is not there.
    alike = (record, other) if record.device == other.device else (record,)
    listed = (each.prediction.gpu_total_bytes for each in alike if each.prediction)
    total, share = next(filter(None, (*map(_total, alike), *listed)), None), _share(record)
    return round(total * share) if total and share else None


def _total(record: Record) -> float | None:
    budget, share = record.figures.budget_bytes, _share(record)
    return record.gpu_total_bytes or (budget / share if budget and share else None)


def _graph_charge(record: Record, budget: int | None) -> int | None:
    """Graphs cost capacity only in releases that take them, or a guess at them, from the budget."""
    figures, accounting = record.figures, accounting_of(record)
    are_off = record.setting("enforce_eager") or record.setting("cudagraph_mode") == "NONE"
    if are_off or record.on_cpu:
        return 0
    if accounting.subtracts_graphs:
        return figures.cuda_graph_bytes
    estimate = figures.cuda_graph_estimate_bytes
    parts = [
        figures.weights_bytes,
        figures.activation_bytes,
        figures.non_torch_bytes,
        figures.kv_cache_bytes,
    ]
    if estimate and budget and None not in parts:  # a variable can switch it, so the sum decides
        return estimate if budget - sum(filter(None, parts)) > estimate / 2 else 0
    return estimate if accounting.subtracts_graph_estimate else 0


def _rates(base: Record, new: Record, old: Capacity, now: Capacity) -> tuple[float, float] | None:
    """Bytes per token of capacity on each side. They are equal unless the evidence shows more."""
    before, after = _rate(base, old), _rate(new, now)
    if before is None or after is None:
        known = before or after
        return (known[0], known[0]) if known else None
    is_same = abs(after[0] / before[0] - 1) <= before[1] + after[1] + _GRANULE_SHARE
    return before[0], before[0] if is_same else after[0]


def _rate(record: Record, capacity: Capacity) -> tuple[float, float] | None:
    """The rate, and by what share it may be off."""
    pool = record.figures.kv_cache_bytes
    if pool and pool > 0:
        error = capacity.resolution / 2 / capacity.tokens
        if not record.is_unrounded("kv_cache_bytes"):  # rounded, and not all of it in blocks
            error += LOG_STEP_BYTES / 2 / pool + _LARGEST_USUAL_BLOCK / capacity.tokens
        return pool / capacity.tokens, error
    # This much of a prediction is arithmetic on the config, with no fitted constant.
    stated = record.figures.kv_bytes_per_token
    per_token = stated or (record.predicted and record.predicted.kv_bytes_per_token)
    is_uniform = count_is_capacity(record) or counts_only_blocks(record)
    return (per_token, 0) if per_token and is_uniform else None

"""A comparison of one configuration, in words and as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from profiler.analysis.compare import Comparison, Status
from profiler.analysis.compare.causes import LOG_STEP_BYTES, ROUNDING_BYTES
from profiler.analysis.compare.differences import Difference
from profiler.analysis.compare.repeats import Repeats
from profiler.analysis.compare.verdict import Movement
from profiler.core.figures import Outcome
from profiler.core.thresholds import CAPACITY
from profiler.core.units import format_bytes
from profiler.report.text import LABELS, show_figure, show_value

CAUSE_LABELS = {
    "budget": "budget",
    "weights": "weights",
    "activation": "peak activation",
    "non_torch": "non-torch",
    "cuda_graph": "CUDA graphs",
    "bytes_per_token": "bytes per token",
    "unexplained": "unexplained",
}
_NOTABLE_SHARE = 0.1
"""Of the largest cause. The JSON has them all."""


def signed(text: str, value: float) -> str:
    return f"{'−' if value < 0 else '+'}{text}"


def name_of(asked: Mapping[str, object]) -> str:
    """It does not depend on the engine's version, or on what else was run."""
    rest = (
        f"{name}={show_value(asked[name], in_full=True)}"
        for name in sorted(asked.keys() - {"model", "engine", "gpu"})
    )
    return " ".join([f"{asked['model']} on {asked['gpu']}, {asked['engine']}", *rest])


def headline(comparison: Comparison) -> str:
    base, new = comparison.base, comparison.new
    if base is None or new is None:
        return f"not in the {'base' if base is None else 'new results'}"
    parts = [*_about_outcomes(comparison, base, new), *_about_capacity(comparison)]
    parts += (
        _about_figure(each)
        for name, each in comparison.movements.items()
        if name != CAPACITY and each.status is not Status.UNCHANGED
    )
    return "; ".join(parts)


def capacity_change(comparison: Comparison) -> str:
    return "; ".join(_about_capacity(comparison))


def _about_outcomes(comparison: Comparison, base: Repeats, new: Repeats) -> Iterator[str]:
    old, now = base.typical.outcome, new.typical.outcome
    shares = [(len(side.started), len(side.records)) for side in (base, new)]
    if now is Outcome.SKIPPED:
        yield "was skipped"
    elif old is not now:
        yield f"{old} → {now}"
        moved = [c for c, size in comparison.shifts.sizes.items() if abs(size) > LOG_STEP_BYTES]
        if moved and comparison.token_change is None:
            yield ", ".join(_cause(comparison, cause) for cause in moved)
    elif now is not Outcome.OK:
        yield f"{now} on both sides"
    elif any(started < tried for started, tried in shares):
        yield "{} of {} starts succeeded, and now {} of {}".format(*shares[0], *shares[1])


def _about_capacity(comparison: Comparison) -> Iterator[str]:
    capacity, change = comparison.capacity, comparison.token_change
    if capacity is None:
        return
    if change is None:
        yield f"KV capacity is unknown in the {'base' if capacity.base is None else 'new run'}"
        return
    tokens = comparison.split.tokens
    largest = max(map(abs, tokens.values()))
    notable = [cause for cause in tokens if abs(tokens[cause]) > _NOTABLE_SHARE * largest]
    notable.sort(key=lambda cause: -abs(tokens[cause]))
    if not change:  # causes that cancel are news; a log's rounding is not
        is_rounding = "unexplained" in notable and len(notable) <= 2
        notable = [] if is_rounding and _is_rounding(comparison, notable) else notable
    causes = ", ".join(_cause(comparison, cause) for cause in notable)
    share = abs(change) / (capacity.base or 1)
    percent = signed(f"{share:.1%}" if share >= 0.00995 else f"{share:.2%}", change)
    amount = f"{signed(f'{abs(change):,}', change)} tokens ({percent})" if change else "no change"
    yield f"{amount}: {causes}" if causes else amount


def _is_rounding(comparison: Comparison, causes: list[str]) -> bool:
    sizes = (comparison.shifts.sizes.get(cause, 0) for cause in causes)
    return not comparison.split.rates and max(map(abs, sizes)) <= ROUNDING_BYTES


def _cause(comparison: Comparison, cause: str) -> str:
    if cause in comparison.shifts.sizes:
        size = comparison.shifts.sizes[cause]
        amount = signed(format_bytes(abs(size)), size)
    elif cause == "bytes_per_token" and (rates := comparison.split.rates):
        amount = " → ".join(map(format_bytes, rates))
    else:
        tokens = comparison.split.tokens[cause]
        amount = signed(f"{abs(tokens):,} tokens", tokens)
    return f"{CAUSE_LABELS[cause]} {amount}"


def _about_figure(moved: Movement) -> str:
    label = LABELS[moved.figure]
    if moved.change is None:
        return f"{label} is unknown in the new run"
    amount = signed(show_figure(moved.figure, abs(moved.change)), moved.change)
    return f"{label} {amount} against a threshold of {moved.threshold.text}"


def show_difference(difference: Difference) -> str:
    name, old, new, kind = difference
    return f"{'default ' * (kind == 'default')}{name} {show_value(old)} → {show_value(new)}"


def remarks_on(comparison: Comparison) -> Iterator[str]:
    """What a reader needs in order to trust the verdict, or to act on it."""
    new, capacity = comparison.new, comparison.capacity
    if comparison.differences:
        yield f"Differs in: {'; '.join(map(show_difference, comparison.differences))}."
    failed = next((each for each in new.records if each.reason), None) if new else None
    if failed and comparison.status is not Status.UNCHANGED:
        yield f"Reason: {failed.reason}"
        if failed.diagnosis and failed.diagnosis.remedies:
            yield f"Try: {failed.diagnosis.remedies[0].text}"
    if comparison.split.tokens.get("unexplained") and comparison.shifts.unknown:
        unknown = ", ".join(CAUSE_LABELS[cause] for cause in comparison.shifts.unknown)
        yield f"Not shown on both sides, and so part of what is unexplained: {unknown}."
    if capacity and capacity.change and capacity.base and capacity.noise:
        is_excused = capacity.threshold.allowance(capacity.base) < abs(capacity.change)
        if is_excused and capacity.status is Status.UNCHANGED:
            yield f"That is within the noise floor of {capacity.noise:,.0f} tokens."
    sides = filter(None, (comparison.base, new))
    if any(record.was_shared for side in sides for record in side.records):
        yield "Someone else was using the GPU in one of these runs."


def as_json(comparison: Comparison, fails: bool) -> dict[str, Any]:
    asked, capacity = comparison.subject.asked, comparison.capacity
    record = comparison.subject.typical
    return {
        "status": comparison.status,
        "fails": fails,
        "name": name_of(asked),
        "model": record.model,
        "gpu": record.gpu,
        "settings": record.settings,
        "summary": headline(comparison),
        "kv_cache_tokens_change": comparison.token_change,
        "causes": comparison.split.tokens,
        "cause_bytes": comparison.shifts.sizes,
        "base": _side(comparison.base, capacity and capacity.base),
        "new": _side(comparison.new, capacity and capacity.new),
        "figures": {
            name: each._asdict() | {"threshold": each.threshold.text, "status": each.status}
            for name, each in comparison.movements.items()
        },
        "differences": [each._asdict() for each in comparison.differences],
    }


def _side(side: Repeats | None, capacity: float | None) -> dict[str, Any] | None:
    if side is None:
        return None
    return {
        "ids": [each.id for each in side.records],
        "engine_version": side.version,
        "outcome": side.typical.outcome,
        "capacity_tokens": capacity or side.median(CAPACITY),
    }

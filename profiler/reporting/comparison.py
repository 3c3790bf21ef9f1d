"""One comparison of two runs, as sentences and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from profiler.analysis.compare import Comparison, Status
from profiler.analysis.compare.causes import LOG_STEP_BYTES, ROUNDING_BYTES
from profiler.analysis.compare.pairing import SIMULATED, Difference, Repeats
from profiler.analysis.compare.status import FigureChange
from profiler.analysis.compare.workloads import (
    KV_USED,
    WorkloadChange,
    WorkloadSide,
)
from profiler.core.figures import LABELS, Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.core.units import counted, format_bytes
from profiler.reporting.labels import workload_labels
from profiler.reporting.text import show_figure, show_value

CAUSE_LABELS = {
    "engines": "data-parallel engines",
    "budget": "budget",
    "weights": "weights",
    "drafter_weights": "drafter weights",
    "lora": "LoRA buffers",
    "activation": "peak activation",
    "non_torch": "non-torch",
    "cuda_graph": "CUDA graphs",
    "bytes_per_token": "bytes per token",
    "drafter_kv_cache": "drafter KV",
    "unexplained": "unexplained",
}
_SAME_CAPACITY = "same KV capacity"
_NOTABLE_SHARE = 0.1
"""A summary leaves out causes below this share of the largest. The JSON has them all."""
_MOST_WORKLOADS_NAMED = 3


def signed(text: str, value: float) -> str:
    return f"{'−' if value < 0 else '+'}{text}"


def as_shown(asked: Mapping[str, object]) -> dict[str, object]:
    """That a run was simulated is shown with its GPU."""
    shown = dict(asked)
    if shown.pop(SIMULATED, None):
        shown["gpu"] = f"simulated {shown.get('gpu', 'GPU')}"
    return shown


def configuration_name(asked: Mapping[str, object]) -> str:
    """The name does not depend on the engine's version, or on the other runs."""
    asked = as_shown(asked)
    rest = (
        f"{name}={show_value(asked[name], in_full=True)}"
        for name in sorted(asked.keys() - {"model", "engine", "gpu"})
    )
    return " ".join([f"{asked['model']} on {asked['gpu']}, {asked['engine']}", *rest])


def headline(comparison: Comparison) -> str:
    base, new = comparison.base, comparison.new
    if base is None or new is None:
        return f"not in the {'base' if base is None else 'new results'}"
    parts = [*_describe_outcomes(comparison, base, new), *_describe_capacity(comparison)]
    parts += (
        _describe_figure(each)
        for name, each in comparison.changes.items()
        if name != CAPACITY and each.status is not Status.UNCHANGED
    )
    parts += _describe_workloads(comparison.workloads)
    return "no change" if parts == [_SAME_CAPACITY] else "; ".join(parts)


def _describe_workloads(changes: Sequence[WorkloadChange]) -> Iterator[str]:
    """Workloads that changed in the same way are named together."""
    labels = workload_labels(each.workload for each in changes)
    by_text = defaultdict(list)
    for each in changes:
        if text := " and ".join(_describe_workload(each)):
            by_text[text].append(labels[each.workload])
    for text, names in list(by_text.items())[:_MOST_WORKLOADS_NAMED]:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield f"workload {names[0]}{others}: {text}"
    if hidden := list(by_text.values())[_MOST_WORKLOADS_NAMED:]:
        yield f"{counted(sum(map(len, hidden)), 'other workload')} changed too"


def _describe_workload(change: WorkloadChange) -> Iterator[str]:
    base, new = change.base, change.new
    if new is None:
        yield "not in the new results"
    elif base is None:
        yield "not in the base" + (
            "" if new.outcome is Outcome.OK else f", and ends as {new.outcome}"
        )
    elif base.outcome is not new.outcome:
        yield f"{base.outcome} → {new.outcome}"
    elif base.share_served != new.share_served:
        yield f"served in {base.share_served:.0%} of the tries, and now in {new.share_served:.0%}"
    if change.gated and change.gated.status is not Status.UNCHANGED:
        yield _describe_figure(change.gated)
    if change.begins_to_preempt:
        yield "requests are now preempted"
    if change.lost_its_requests:
        yield "the server no longer runs any of its requests"


def capacity_change(comparison: Comparison) -> str:
    return "; ".join(_describe_capacity(comparison))


def _describe_outcomes(comparison: Comparison, base: Repeats, new: Repeats) -> Iterator[str]:
    old, now = base.typical.outcome, new.typical.outcome
    if comparison.workloads:  # both started, and a workload's failure is told with its name
        old = now = Outcome.OK
    shares = [(len(side.started), len(side.records)) for side in (base, new)]
    if now is Outcome.SKIPPED:
        yield "was skipped"
    elif old is not now:
        yield f"{old} → {now}"
        if comparison.token_change is None and (moved := list(_what_moved(comparison, base, new))):
            yield ", ".join(moved)
    elif now is not Outcome.OK:
        yield f"{now} on both sides"
    elif any(started < tried for started, tried in shares):
        yield "{} of {} starts succeeded, and now {} of {}".format(*shares[0], *shares[1])


def _what_moved(comparison: Comparison, base: Repeats, new: Repeats) -> Iterator[str]:
    """For a start that failed on one side, the largest cause first."""
    sizes = comparison.shifts.sizes
    for cause in sorted(sizes, key=lambda cause: -abs(sizes[cause])):
        if abs(sizes[cause]) > LOG_STEP_BYTES:
            yield _cause(comparison, cause)
    sides = (base.typical, new.typical)
    figures = {
        "KV pool": map(_pool_bytes, sides),
        "KV for one full-length request": map(_request_bytes, sides),
        "captured graphs": (each.figures.cuda_graph_bytes for each in sides),
    }
    for label, (old, now) in figures.items():
        if old and now is not None and abs(now - old) > max(ROUNDING_BYTES, abs(old) / 100):
            yield f"{label} {format_bytes(old)} → {format_bytes(now)}"


def _pool_bytes(record: Record) -> float | None:
    size = record.figures.kv_cache_bytes
    return record.failure.kv_available_bytes if size is None and record.failure else size


def _request_bytes(record: Record) -> float | None:
    pool, requests = record.figures.kv_cache_bytes, record.figures.max_concurrency
    stated = record.failure.kv_needed_bytes if record.failure else None
    return stated or (pool / requests if pool and requests else None)


def _describe_capacity(comparison: Comparison) -> Iterator[str]:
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
    if not change:  # report causes that cancel out, unless they are a log's rounding
        is_rounding = "unexplained" in notable and len(notable) <= 2
        notable = [] if is_rounding and _is_rounding(comparison, notable) else notable
    causes = ", ".join(_cause(comparison, cause) for cause in notable)
    share = abs(change) / (capacity.base or 1)
    percent = signed(f"{share:.1%}" if share >= 0.00995 else f"{share:.2%}", change)
    moved = f"{signed(f'{abs(change):,}', change)} tokens ({percent})"
    amount = moved if change else _SAME_CAPACITY
    yield f"{amount}: {causes}" if causes else amount


def _is_rounding(comparison: Comparison, causes: list[str]) -> bool:
    sizes = (comparison.shifts.sizes.get(cause, 0) for cause in causes)
    return not comparison.split.rates and max(map(abs, sizes)) <= ROUNDING_BYTES


def _cause(comparison: Comparison, cause: str) -> str:
    if cause in comparison.shifts.sizes:
        size = comparison.shifts.sizes[cause]
        amount = signed(format_bytes(abs(size)), size)
    elif cause == "engines":
        sides = filter(None, (comparison.base, comparison.new))
        amount = " → ".join(str(side.typical.engine_count) for side in sides)
    elif cause == "bytes_per_token" and (rates := comparison.split.rates):
        amount = " → ".join(map(format_bytes, rates))
    else:
        tokens = comparison.split.tokens[cause]
        amount = signed(f"{abs(tokens):,} tokens", tokens)
    return f"{CAUSE_LABELS[cause]} {amount}"


def _describe_figure(moved: FigureChange) -> str:
    label = LABELS[moved.figure]
    if moved.change is None:
        return f"{label} is unknown in the new run"
    amount = signed(show_figure(moved.figure, abs(moved.change)), moved.change)
    return f"{label} {amount} against a threshold of {moved.threshold.text}"


def show_difference(difference: Difference) -> str:
    name, old, new, kind = difference
    return f"{'default ' * (kind == 'default')}{name} {show_value(old)} → {show_value(new)}"


def remarks_on(comparison: Comparison) -> Iterator[str]:
    """Yield the details that explain a comparison's status, and any suggested fix."""
    new, capacity = comparison.new, comparison.capacity
    if comparison.paired_by and comparison.base and new:
        names = f"{comparison.base.typical.origin_or_id} and {new.typical.origin_or_id}"
        rule = comparison.paired_by
        yield f"The runs are not known to be repeats, so {names} are paired by {rule}."
    if comparison.differences:
        yield f"Differs in: {'; '.join(map(show_difference, comparison.differences))}."
    broken = [each.new for each in comparison.workloads if each.status is Status.REGRESSED]
    for reason in dict.fromkeys(each.reason for each in broken if each and each.reason):
        yield f"Reason: {reason}"
    failed = (
        next((r for r in new.records if r.reason and not new.did_start(r)), None) if new else None
    )
    if failed and comparison.status is not Status.UNCHANGED:
        yield f"Reason: {failed.reason}"
        if failed.diagnosis and failed.diagnosis.remedies:
            yield f"Try: {failed.diagnosis.remedies[0].text}"
    if comparison.split.tokens.get("unexplained") and comparison.shifts.unknown:
        unknown = ", ".join(CAUSE_LABELS[cause] for cause in comparison.shifts.unknown)
        yield f"Counted as unexplained, because one side does not report them: {unknown}."
    if capacity and capacity.change and capacity.base and capacity.noise:
        exceeds_threshold = capacity.threshold.allowance(capacity.base) < abs(capacity.change)
        if exceeds_threshold and capacity.status is Status.UNCHANGED:
            yield f"That is within the noise floor of {capacity.noise:,.0f} tokens."
    sides = filter(None, (comparison.base, new))
    if any(record.was_shared for side in sides for record in side.records):
        yield "Another process was using the GPU in one of these runs."
    yield from _about_simulations(comparison)


def _about_simulations(comparison: Comparison) -> Iterator[str]:
    if not (comparison.base and comparison.new and comparison.new.typical.is_simulated):
        return
    old, now = comparison.base.typical.warnings, comparison.new.typical.warnings
    for text in dict.fromkeys((*old, *now)):
        side = "Both sides" if text in old and text in now else "Base" if text in old else "New"
        yield f"{side}: {text}"


def as_json(comparison: Comparison, fails: bool) -> dict[str, Any]:
    asked, capacity = comparison.subject.asked, comparison.capacity
    record = comparison.subject.typical
    return {
        "status": comparison.status,
        "fails": fails,
        "name": configuration_name(asked),
        "model": record.model,
        "gpu": record.gpu,
        "is_simulated": record.is_simulated,
        "settings": record.settings,
        "summary": headline(comparison),
        "paired_by": comparison.paired_by,
        "kv_cache_tokens_change": comparison.token_change,
        "causes": comparison.split.tokens,
        "cause_bytes": comparison.shifts.sizes,
        "base": _side(comparison.base, capacity and capacity.base),
        "new": _side(comparison.new, capacity and capacity.new),
        "figures": {
            name: each._asdict() | {"threshold": each.threshold.text, "status": each.status}
            for name, each in comparison.changes.items()
        },
        "differences": [each._asdict() for each in comparison.differences],
        "workloads": [
            {
                "workload": each.workload.model_dump(mode="json"),
                "status": each.status,
                "begins_to_preempt": each.begins_to_preempt,
                "base": _workload_side(each.base),
                "new": _workload_side(each.new),
            }
            for each in comparison.workloads
        ],
    }


def _workload_side(side: WorkloadSide | None) -> dict[str, Any] | None:
    if side is None:
        return None
    return {"outcome": side.outcome, KV_USED: side.kv_used_bytes, "preemptions": side.preemptions}


def _side(side: Repeats | None, capacity: float | None) -> dict[str, Any] | None:
    if side is None:
        return None
    return {
        "ids": [each.id for each in side.records],
        "engine_version": side.version,
        "outcome": side.typical.outcome,
        "capacity_tokens": capacity or side.median(CAPACITY),
    }

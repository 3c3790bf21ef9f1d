"""What was found, in a few sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from profiler.analysis.compare.capacity import capacity_of
from profiler.analysis.compare.history import History
from profiler.core.figures import Outcome
from profiler.core.units import format_bytes
from profiler.report.frame import baseline_errors
from profiler.report.history import describe_step
from profiler.report.html.accuracy import ESTIMATORS, errors_of
from profiler.report.html.parts import Run
from profiler.report.html.sweeps import Line

_NOT_SETTINGS = ("model", "gpu", "engine", "engine_version")
_LEAST_EFFECT = 0.001


def findings(
    runs: Sequence[Run], axes: dict[str, list[Line]], histories: Sequence[History]
) -> list[str]:
    started = [run for run in runs if run.record.outcome is Outcome.OK]
    paragraphs = (
        _outcomes(runs, started),
        _capacity(started, axes),
        _steps(histories),
        _accuracy(started),
    )
    return list(filter(None, map(" ".join, paragraphs)))


def _outcomes(runs: Sequence[Run], started: Sequence[Run]) -> Iterator[str]:
    failed = Counter(run.record.outcome for run in runs if run.record.outcome is not Outcome.OK)
    if len(runs) == 1:
        record = runs[0].record
        yield f"The run ended as {record.outcome}." if failed else "The engine started."
        if record.diagnosis:
            yield record.diagnosis.summary
    elif failed:
        kinds = ", ".join(f"{outcome} ({count:,})" for outcome, count in failed.most_common(3))
        rest = "The others mostly" if len(failed) > 3 else "The others" if started else "They"
        yield f"{len(started):,} of {len(runs):,} runs started. {rest} ended as {kinds}."
    else:
        yield f"All {len(runs):,} runs started."
    if on_cpu := sum(run.record.on_cpu for run in runs):
        which = "" if on_cpu == len(runs) else f" of {on_cpu:,} of the runs"
        yield f"The figures{which} are host memory, measured on a CPU."
    if warned := sum(bool(run.record.warnings) for run in runs):
        yield f"There are warnings on {warned:,} of the runs."


def _capacity(started: Sequence[Run], axes: dict[str, list[Line]]) -> Iterator[str]:
    tokens = [capacity.tokens for run in started if (capacity := capacity_of(run.record))]
    if len(tokens) < 2:
        return
    if min(tokens) == max(tokens):
        yield f"KV capacity is {tokens[0]:,} tokens in each."
    else:
        yield f"KV capacity is from {min(tokens):,} to {max(tokens):,} tokens."
    spans = {name: lines[0].span for name, lines in axes.items() if name not in _NOT_SETTINGS}
    if spans:
        name, (low, high) = min(spans.items(), key=lambda each: each[1][0] / each[1][1])
        if 1 - low / high > _LEAST_EFFECT:
            yield f"Of the settings, {name} alone moves it most: from {low:,} to {high:,}."
    used = [
        (figures.kv_cache_used_peak_bytes, figures.kv_cache_bytes)
        for figures in (run.record.observed for run in started)
        if figures.kv_cache_used_peak_bytes and figures.kv_cache_bytes
    ]
    if used:
        most, pool = max(used, key=lambda each: each[0] / each[1])
        yield f"At their fullest, requests used {most / pool:.1%} of a {format_bytes(pool)} pool."


def _steps(histories: Sequence[History]) -> Iterator[str]:
    steps = [(each, point) for each in histories for point in each.points if point.stepped]
    if not steps:
        if histories:
            yield "No figure stepped between versions or result sets."
        return

    def weight(step: int) -> tuple[bool, float]:
        point = steps[step][1]
        capacity = point.change.capacity if point.change else None
        share = (capacity.change or 0) / (capacity.base or 1) if capacity else 0
        return "outcome" in point.stepped, abs(share)

    history, point = steps[max(range(len(steps)), key=weight)]
    which = "The one step" if len(steps) == 1 else f"The largest of {len(steps):,} steps"
    model = history.asked["model"]
    yield f"{which} in the history is {model} at {point.label}: {describe_step(point)}."


def _accuracy(started: Sequence[Run]) -> Iterator[str]:
    if errors := [abs(error) for _, error in errors_of(started, "kv_cache_tokens")]:
        if not any(errors):
            yield "The model predicts the KV tokens exactly."
        elif len(errors) == 1:
            yield f"In the one run with a prediction, its KV tokens are off by {errors[0]:.2%}."
        else:
            typical = f"{median(errors):.2%} at the median and {max(errors):.2%} at worst"
            yield f"The model's KV tokens are off by {typical}."
    if needs := list(filter(None, (baseline_errors(run.record) for run in started))):
        first, second, ours = (
            f"{median(abs(each[name] or 0) for each in needs):.1%} for {label}"
            for name, (label, _) in ESTIMATORS.items()
        )
        yield f"On one request's memory, the median error is {ours}, {first} and {second}."

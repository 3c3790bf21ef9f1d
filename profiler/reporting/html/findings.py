"""The sentences with which a report opens."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median

from profiler.analysis.compare.capacity import capacity_of
from profiler.analysis.compare.history import History
from profiler.analysis.compare.likeness import hides_settings
from profiler.analysis.compare.pairing import was_ready
from profiler.core.figures import Outcome
from profiler.core.units import counted, format_bytes
from profiler.reporting.frame import baseline_errors
from profiler.reporting.history import describe_step
from profiler.reporting.html.accuracy import ESTIMATORS, errors_of
from profiler.reporting.html.graphs import Graphs, graph_findings
from profiler.reporting.html.memory import where_it_went
from profiler.reporting.html.parts import Run
from profiler.reporting.html.sweeps import Line, unlike_repeats
from profiler.reporting.html.workloads import preemption_findings
from profiler.reporting.labels import OUTCOME_WORDS
from profiler.reporting.simulation import about_simulations

_NOT_SETTINGS = ("model", "gpu", "engine", "engine_version")
_LEAST_EFFECT = 0.001


def findings(
    runs: Sequence[Run],
    axes: dict[str, list[Line]],
    histories: Sequence[History],
    graphs: Sequence[Graphs],
) -> list[str]:
    started = [run for run in runs if was_ready(run.record)]
    paragraphs = (
        about_simulations([(run.number, run.record) for run in runs]),
        preemption_findings(runs),
        outcomes(runs, started),
        where_it_went(started),
        capacity(started, axes),
        graph_findings(graphs),
        steps(histories),
        _accuracy(started),
    )
    return list(filter(None, map(" ".join, paragraphs)))


def outcomes(runs: Sequence[Run], started: Sequence[Run]) -> Iterator[str]:
    others = Counter(run.record.outcome for run in runs if not was_ready(run.record))
    cut_off = others.pop(Outcome.INCOMPLETE, 0)
    if len(runs) == 1:
        record = runs[0].record
        is_ok = record.outcome is Outcome.OK
        yield "The engine started." if is_ok else f"The outcome: {OUTCOME_WORDS[record.outcome]}."
        if record.diagnosis:
            yield record.diagnosis.summary
    elif len(started) == len(runs):
        yield f"All {len(runs):,} runs started."
    else:
        yield f"{len(started):,} of {len(runs):,} runs started."
        if others:
            kinds = ", ".join(f"{OUTCOME_WORDS[kind]} ({n:,})" for kind, n in others.most_common(3))
            yield f"{others.total():,} did not{', mostly' * (len(others) > 3)}: {kinds}."
        if cut_off:
            yield f"The outcome of {counted(cut_off, 'run')} is unknown, since the log is cut off."
    if len(runs) > 1 and (broken := sum(r.record.outcome is not Outcome.OK for r in started)):
        yield f"Of those that started, {broken:,} failed later, under load."
    if on_cpu := sum(run.record.on_cpu for run in runs):
        which = "" if on_cpu == len(runs) else f" of {on_cpu:,} of the runs"
        yield f"The figures{which} are host memory, measured on a CPU."
    if warned := sum(bool(run.record.warnings) for run in runs):
        yield f"There are warnings on {warned:,} of the runs."


def capacity(started: Sequence[Run], axes: dict[str, list[Line]]) -> Iterator[str]:
    tokens = [size.tokens for run in started if (size := capacity_of(run.record))]
    if len(tokens) < 2:
        return
    if min(tokens) == max(tokens):
        yield f"KV capacity is {tokens[0]:,} tokens in each."
    else:
        yield f"KV capacity is from {min(tokens):,} to {max(tokens):,} tokens."
    spans = {name: lines[0].span for name, lines in axes.items() if name not in _NOT_SETTINGS}
    if unlike := unlike_repeats(started):
        yield (
            f"Runs whose logs show the same settings hold from {unlike[0]:,} to {unlike[1]:,} "
            "tokens, so a setting that is not logged differs. No setting's effect can be told."
        )
    elif spans:
        name, (low, high) = min(spans.items(), key=lambda each: each[1][0] / each[1][1])
        if 1 - low / high > _LEAST_EFFECT:
            yield f"Of the settings, {name} changes it most: from {low:,} to {high:,}."
    used = [
        (figures.kv_cache_used_peak_bytes, figures.kv_cache_bytes)
        for figures in (run.record.observed for run in started)
        if figures.kv_cache_used_peak_bytes and figures.kv_cache_bytes
    ]
    if used:
        most, pool = max(used, key=lambda each: each[0] / each[1])
        yield f"At the peak, requests used {most / pool:.1%} of a {format_bytes(pool)} pool."


def steps(histories: Sequence[History]) -> Iterator[str]:
    found = [(each, point) for each in histories for point in each.points if point.stepped]
    if not found:
        if histories:
            yield "No figure changed significantly between versions or result sets."
        return

    def weight(step: int) -> tuple[bool, float, float]:
        point = found[step][1]
        tokens = point.change.capacity if point.change else None
        share = tokens.share if tokens else 0
        changes = point.change.changes if point.change else {}
        sizes = (changes[name].change or 0 for name in point.stepped if name.endswith("_bytes"))
        return "outcome" in point.stepped, abs(share), max(map(abs, sizes), default=0)

    history, point = found[max(range(len(found)), key=weight)]
    which = "The only change" if len(found) == 1 else f"The largest of {len(found):,} changes"
    model = history.asked["model"]
    yield f"{which} in the history is {model} at {point.label}: {describe_step(point)}."


def token_accuracy(started: Sequence[Run]) -> Iterator[str]:
    if errors := [abs(error) for _, error in errors_of(started, "kv_cache_tokens")]:
        if not any(errors):
            yield "The model predicts the KV tokens exactly."
        elif len(errors) == 1:
            yield f"In the one run with a prediction, its KV tokens are off by {errors[0]:.2%}."
        else:
            typical = f"{median(errors):.2%} at the median and {max(errors):.2%} at worst"
            yield f"The model's KV tokens are off by {typical}."


def _accuracy(started: Sequence[Run]) -> Iterator[str]:
    yield from token_accuracy(started)
    if needs := list(filter(None, (baseline_errors(run.record) for run in started))):
        first, second, ours = (
            f"{median(abs(each[name] or 0) for each in needs):.1%} for {label}"
            for name, (label, _) in ESTIMATORS.items()
        )
        yield f"For one request's memory, the median error is {ours}, {first} and {second}."
    predicted = (
        run.record for run in started if run.record.predicted and hides_settings(run.record)
    )
    if assumed := sorted({name for record in predicted for name in record.assumed_settings}):
        yield f"Where a log does not show {' or '.join(assumed)}, the prediction assumes it."

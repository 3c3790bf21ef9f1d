"""The result of `kvscope compare`: as sentences, as tables and in each export format."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from profiler.analysis.compare import Comparison, Gate, Status
from profiler.analysis.compare.causes import LOG_STEP_BYTES, ROUNDING_BYTES
from profiler.analysis.compare.pairing import SIMULATED, Difference, Repeats, release_order
from profiler.analysis.compare.status import FigureChange
from profiler.analysis.compare.workloads import (
    KV_USED,
    WorkloadChange,
    WorkloadSide,
    workload_sides,
)
from profiler.core.figures import FIGURE_NAMES, LABELS, Outcome
from profiler.core.record import Record
from profiler.core.thresholds import CAPACITY
from profiler.core.units import counted, format_bytes
from profiler.reporting.export import GateFormat
from profiler.reporting.labels import workload_labels
from profiler.reporting.layout import Section, runs_section, to_markdown, to_text, with_content
from profiler.reporting.text import numbered_remarks, printable, show_figure, show_value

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
_MOST_IN_MARKDOWN = 100
"""A comment on GitHub holds 65,536 characters."""
_MOST_WORKLOADS_NAMED = 3
_LONGEST_NAME = 1000
"""Bencher takes 1,024 characters."""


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
        old, now = (side.typical.origin or side.typical.id for side in (comparison.base, new))
        names = f"{old.removesuffix('#1')} and {now.removesuffix('#1')}"
        yield f"These are not shown to repeat the others, so {comparison.paired_by} pairs {names}."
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


def _describe_degradation(base: Repeats, new: Repeats) -> Iterator[str]:
    old, now = (side.typical.simulation for side in (base, new))
    if old and now and old.sources and now.sources and old.is_degraded != now.is_degraded:
        yield (
            f"only the {'base' if old.is_degraded else 'new run'} has its activation from "
            "kvscope's model, so the sides were not simulated alike"
        )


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


def verdict_line(gate: Gate) -> str:
    counts = Counter(each.status for each in gate.comparisons)
    parts = [f"{counts[status]:,} {status}" for status in Status if counts[status]]
    parts += [f"{len(gate.damage):,} damaged"] if gate.damage else []
    simulated = [each.subject.typical.is_simulated for each in gate.comparisons]
    how = (" (simulated)" if all(simulated) else " (partly simulated)") * any(simulated)
    return f"{'Passed' if gate.passes else 'Failed'}{how}: {', '.join(parts)}"


def conclusion(gate: Gate) -> str:
    """The reason for the verdict, in a sentence."""
    failing = list(filter(gate.fails_on, gate.comparisons))
    stopped = [
        each
        for each in failing
        if each.status is Status.REGRESSED and each.base and each.base.started
        if each.new and not (each.new.started or each.new.with_capacity)
    ]
    if stopped:
        return f"{counted(len(stopped), 'run')} that started before no longer started."
    changes = [each.capacity for each in gate.comparisons if each.capacity]
    lost = [each for each in changes if each.status is Status.REGRESSED and each.change]
    if failing and not lost:
        if all(each.status is Status.REMOVED for each in failing):
            return f"{counted(len(failing), 'run')} of the base could not be checked in full."
        return f"{counted(len(failing), 'run')} became worse, though no loss of capacity shows."
    if gate.damage and not lost:
        return "Some results could not be read, so a loss cannot be ruled out."
    measured = [each for each in lost or changes if each.change is not None]
    if not measured:
        return "No start that worked before fails now."
    worst = min(measured, key=_share_changed)
    if not any(each.change for each in measured):
        return "KV capacity did not change."
    if _share_changed(worst) >= 0:
        return f"KV capacity did not fall, and rose by {max(map(_share_changed, measured)):.1%}" + (
            " at most." if len(measured) > 1 else "."
        )
    amount = f"{-(worst.change or 0):,.0f} tokens ({-_share_changed(worst):.1%})"
    where = " in the worst run" * (len(gate.comparisons) > 1)
    allowed = f"the {worst.threshold.text} allowed"
    is_noise = -(worst.change or 0) > worst.threshold.allowance(worst.base or 0)
    verdict = (
        f"more than {allowed}" if lost else "within noise" if is_noise else f"within {allowed}"
    )
    return f"KV capacity fell by {amount}{where}, which is {verdict}."


def _share_changed(change: FigureChange) -> float:
    return (change.change or 0) / (change.base or 1)


def gate_sections(gate: Gate, most: int | None = None) -> list[Section]:
    """Show at most `most` comparisons, the worst first."""
    ranks = list(Status)
    ordered = sorted(gate.comparisons, key=lambda each: ranks.index(each.status))[:most]
    numbered = list(enumerate(ordered, start=1))
    lines = numbered_remarks((number, headline(each)) for number, each in numbered)
    if hidden := len(gate.comparisons) - len(ordered):
        lines.append(f"{hidden:,} more are not shown; --json has them all.")
    if removed := [e for e in ordered if e.status is Status.REMOVED and gate.fails_on(e)]:
        missing = "run or workload" if any(each.workloads for each in removed) else "run"
        lines.append(f"A missing {missing} fails the gate, unless you give --allow-missing.")
    remarks = ((number, text) for number, each in numbered for text in remarks_on(each))
    sections = [
        Section(verdict_line(gate), lines=[conclusion(gate), *gate.damage[:most], *lines]),
        *([_runs(ordered)] if ordered else []),
        _causes(numbered),
        _workloads(numbered, most),
        Section("Details", lines=numbered_remarks(remarks)),
    ]
    return with_content(sections)


def _runs(comparisons: Sequence[Comparison]) -> Section:
    def tokens(each: Comparison, side: str) -> str:
        repeats = getattr(each, side)
        capacity = getattr(each.capacity, side, None)
        if capacity is None and repeats and repeats.started:
            capacity = repeats.median(CAPACITY)
        return show_figure(CAPACITY, capacity)

    trailing = {side: [tokens(each, side) for each in comparisons] for side in ("base", "new")}
    trailing["status"] = [each.status for each in comparisons]
    attributes = [
        {**as_shown(each.subject.asked), "version": each.subject.version}
        | ({"build": source} if (source := each.subject.build.source) else {})
        for each in comparisons
    ]
    section = runs_section("KV capacity, in tokens", attributes, trailing)
    last = len(section.header) - 1
    return section._replace(text_columns=section.text_columns - {last - 2, last - 1})


def _causes(numbered: Sequence[tuple[int, Comparison]]) -> Section:
    splits = {number: each.split.tokens for number, each in numbered if each.token_change}
    causes = [cause for cause in CAUSE_LABELS if any(each.get(cause) for each in splits.values())]
    return Section(
        "Causes, in tokens",
        header=["#", *(CAUSE_LABELS[cause].removeprefix("peak ") for cause in causes), "change"],
        rows=[
            [str(number), *(f"{n:+,}" if n else "0" for n in (*map(each.get, causes), total))]
            for number, each in splits.items()
            for total in [sum(each.values())]
        ],
    )


def _workloads(numbered: Sequence[tuple[int, Comparison]], most: int | None) -> Section:
    changes = [(number, each) for number, pair in numbered for each in pair.workloads]
    labels = workload_labels(each.workload for _, each in changes)

    def kv_used(side: WorkloadSide | None) -> str:
        if side and not side.served:
            return side.outcome
        return show_figure(KV_USED, side.kv_used_bytes if side else None)

    def preemptions(side: WorkloadSide | None) -> str:
        return show_figure("preemptions", side.preemptions if side else None)

    rows = [
        [
            str(number),
            labels[each.workload],
            kv_used(each.base),
            kv_used(each.new),
            f"{preemptions(each.base)} → {preemptions(each.new)}",
            each.status,
        ]
        for number, each in changes[:most]
    ]
    lines = []
    if hidden := len(changes) - len(rows):
        lines.append(f"{hidden:,} more are not shown; --json has them all.")
    if not any(KV_USED in pair.changes for _, pair in numbered):
        lines.append("To gate KV used and new preemptions, add --threshold kv_cache_used_peak=1%.")
    return Section(
        "KV used under each workload",
        header=["#", "workload", "base", "new", "preempted", "status"],
        rows=rows,
        lines=lines,
        text_columns=frozenset({1, 5}),
    )


def render_gate(gate: Gate, form: GateFormat, width: int = 80) -> bytes:
    match form:
        case GateFormat.TABLE:
            text = to_text(gate_sections(gate), width)
        case GateFormat.MARKDOWN:
            text = to_markdown(gate_sections(gate, _MOST_IN_MARKDOWN))
        case GateFormat.JSON:
            rows = (as_json(each, gate.fails_on(each)) for each in gate.comparisons)
            text = "".join(f"{json.dumps(row)}\n" for row in rows)
        case GateFormat.JUNIT:
            text = _junit(gate)
        case GateFormat.BENCHER:
            text = json.dumps(_bencher(gate), indent=2) + "\n"
        case GateFormat.GITHUB_ACTION_BENCHMARK:
            text = json.dumps(_bigger_is_better(gate), indent=2) + "\n"
    return text.encode()


def _junit(gate: Gate) -> str:
    suite = Element("testsuite", name="kvscope compare")
    names = [configuration_name(each.subject.asked) for each in gate.comparisons]
    counts = Counter(names)
    for name, each in zip(names, gate.comparisons, strict=True):
        _add_case(suite, f"{name} {each.subject.build}" if counts[name] > 1 else name, each, gate)
    for problem in map(printable, gate.damage):
        case = SubElement(suite, "testcase", classname="kvscope.records", name=problem)
        SubElement(case, "error", message=problem, type="damaged")
    totals = {"tests": str(len(suite))} | {
        total: str(len(suite.findall(f"testcase/{tag}")))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    suite.attrib |= totals
    root = Element("testsuites", tests=totals["tests"], failures=totals["failures"])
    root.set("errors", totals["errors"])
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'


def _add_case(suite: Element, name: str, comparison: Comparison, gate: Gate) -> None:
    case = SubElement(suite, "testcase", classname="kvscope.compare", name=printable(name))
    message = printable(headline(comparison))
    text = "\n".join([message, *map(printable, remarks_on(comparison))])
    if gate.fails_on(comparison):
        SubElement(case, "failure", message=message, type=comparison.status).text = text
    elif comparison.status in (Status.ADDED, Status.REMOVED):
        SubElement(case, "skipped", message=message)
    else:
        SubElement(case, "system-out").text = text


def _tracked(gate: Gate) -> dict[str, Repeats]:
    """Return the new runs that started, named without a version so that charts span upgrades."""
    started = (each.new for each in gate.comparisons if each.new and each.new.started)
    ordered = sorted(started, key=lambda each: release_order(each.version))
    return {_shortened(printable(configuration_name(each.asked))): each for each in ordered}


def _shortened(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]} {hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _bencher(gate: Gate) -> dict[str, object]:
    benchmarks: dict[str, object] = {}
    for name, repeats in _tracked(gate).items():
        benchmarks[name] = _measures({figure: repeats.values(figure) for figure in FIGURE_NAMES})
        for workload, side in workload_sides(repeats).items() if repeats.by_workload else ():
            if side.kv_used:
                own_name = _shortened(printable(f"{name} workload={workload.summary}"))
                benchmarks[own_name] = _measures({KV_USED: side.kv_used})
    return benchmarks


def _measures(figures: Mapping[str, Sequence[float]]) -> dict[str, object]:
    return {
        figure.replace("_", "-"): {
            "value": median_low(values),
            "lower_value": min(values),
            "upper_value": max(values),
        }
        for figure, values in figures.items()
        if values
    }


def _bigger_is_better(gate: Gate) -> list[object]:
    """github-action-benchmark has one direction for a whole file, so it gets only capacity."""
    return [
        {
            "name": name,
            "unit": "tokens",
            "value": tokens,
            "range": f"± {repeats.spread(CAPACITY) / 2:.0f}",
            "extra": printable(f"{repeats.asked['engine']} {repeats.version or ''}".strip()),
        }
        for name, repeats in _tracked(gate).items()
        if (tokens := repeats.median(CAPACITY))
    ]

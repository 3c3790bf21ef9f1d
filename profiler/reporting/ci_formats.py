"""The result of `kvscope compare` for CI tools: JUnit, Bencher and github-action-benchmark."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_low
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from profiler.analysis.compare import Comparison, Gate, Status
from profiler.analysis.compare.pairing import Repeats, release_order
from profiler.analysis.compare.workloads import (
    KV_USED,
    workload_sides,
)
from profiler.core.figures import FIGURE_NAMES
from profiler.core.thresholds import CAPACITY
from profiler.reporting.comparison import (
    configuration_name,
    headline,
    remarks_on,
)
from profiler.reporting.text import printable

_LONGEST_NAME = 1000
"""Bencher takes 1,024 characters."""


def junit_report(gate: Gate) -> str:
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


def bencher_metrics(gate: Gate) -> dict[str, object]:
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


def github_benchmarks(gate: Gate) -> list[object]:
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

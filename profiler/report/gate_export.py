"""A gate's result in each of its formats."""

import hashlib
import json
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from profiler.analysis.compare import Comparison, Gate, Status
from profiler.analysis.compare.asked import release_order
from profiler.analysis.compare.repeats import Repeats
from profiler.core.figures import FIGURE_NAMES
from profiler.core.thresholds import CAPACITY
from profiler.report.change import as_json, headline, name_of, remarks_on
from profiler.report.export import GateFormat
from profiler.report.gate import gate_sections
from profiler.report.layout import to_markdown, to_text
from profiler.report.text import printable

_MOST_IN_MARKDOWN = 100
"""A comment on GitHub holds 65,536 characters."""
_LONGEST_NAME = 1000
"""Bencher takes 1,024 characters."""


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
    names = [name_of(each.subject.asked) for each in gate.comparisons]
    counts = Counter(names)
    for name, each in zip(names, gate.comparisons, strict=True):
        _add_case(suite, f"{name} {each.subject.version}" if counts[name] > 1 else name, each, gate)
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
    """The new runs that started. A name has no version, so that its chart goes on over upgrades."""
    started = (each.new for each in gate.comparisons if each.new and each.new.started)
    ordered = sorted(started, key=lambda each: release_order(each.version))
    return {_bounded(printable(name_of(each.asked))): each for each in ordered}


def _bounded(name: str) -> str:
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]} {hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _bencher(gate: Gate) -> dict[str, object]:
    return {
        name: {
            figure.replace("_", "-"): {
                "value": repeats.median(figure),
                "lower_value": min(values),
                "upper_value": max(values),
            }
            for figure in FIGURE_NAMES
            if (values := repeats.values(figure))
        }
        for name, repeats in _tracked(gate).items()
    }


def _bigger_is_better(gate: Gate) -> list[object]:
    """That action takes one direction for a whole file, so it gets capacity alone."""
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

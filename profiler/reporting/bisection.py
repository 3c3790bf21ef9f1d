"""The result of `kvscope bisect`, as text and as JSON."""

from typing import Any

from profiler.analysis.compare import Comparison, Gate
from profiler.core.units import counted
from profiler.reporting.comparison import as_json, configuration_name, headline, remarks_on
from profiler.reporting.layout import Section, with_content
from profiler.runner.bisect import Bisection, Trial


def answer_line(found: Bisection) -> str:
    return "Simulated, not measured: " * found.is_simulated + _answer(found)


def _answer(found: Bisection) -> str:
    if not found.candidates:
        return f"{found.builds[-1]} passes the gate against {found.builds[0]}."
    *skipped, last = found.candidates
    if not skipped:
        return f"{last} is the first that fails the gate. {found.last_good} passes."
    return (
        f"The first that fails the gate is one of {', '.join(found.candidates)}. "
        f"{found.last_good} passes, {last} fails, and what lies between gave no result."
    )


def bisection_sections(found: Bisection) -> list[Section]:
    lines = []
    if found.first_bad and found.first_bad.gate and found.step:
        failure, step = _worst(found.first_bad.gate), _worst(found.step)
        assert step.base is not None
        lines.append(f"Against {step.base.version}: {headline(step)}")
        if headline(failure) != headline(step):
            lines.append(f"Against {found.builds[0]}: {headline(failure)}")
        how = "Simulated" if found.is_simulated else "Measured"
        lines += [f"{how} with {configuration_name(step.subject.asked)}.", *remarks_on(step)]
    starts = counted(found.starts, "simulated start" if found.is_simulated else "start")
    tried = Section(
        f"{starts} for {counted(len(found.builds), 'build')}",
        header=["build", "run", "verdict", f"against {found.builds[0]}"],
        rows=[
            [each.build, each.records[0].id if each.records else "", each.verdict, _detail(each)]
            for each in sorted(found.trials, key=lambda each: found.builds.index(each.build))
        ],
        text_columns=frozenset(range(4)),
    )
    return [Section(answer_line(found), lines=lines), *with_content([tried])]


def trial_as_json(trial: Trial) -> dict[str, Any]:
    return {
        "build": trial.build,
        "verdict": trial.verdict,
        "ids": [record.id for record in trial.records],
        "summary": headline(_worst(trial.gate)) if trial.gate else None,
        "reason": trial.reason,
    }


def bisection_as_json(found: Bisection) -> dict[str, Any]:
    bad = found.first_bad
    return {
        "first_bad": bad.build if bad else None,
        "last_good": found.last_good,
        "is_exact": len(found.candidates) == 1,
        "candidates": list(found.candidates),
        "starts": found.starts,
        "is_simulated": found.is_simulated,
        "comparison": _gate_as_json(bad.gate if bad else None),
        "step": _gate_as_json(found.step),
    }


def _gate_as_json(gate: Gate | None) -> dict[str, Any] | None:
    return as_json(_worst(gate), not gate.passes) if gate else None


def _worst(gate: Gate) -> Comparison:
    return max(gate.comparisons, key=gate.fails_on)


def _detail(trial: Trial) -> str:
    if trial.gate:
        return headline(_worst(trial.gate))
    return (trial.reason or "").partition("\n")[0]

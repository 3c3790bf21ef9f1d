"""A cluster's jobs, as `submit` and `status` show them."""

from collections.abc import Sequence

from profiler.cluster.submission import JobState
from profiler.report.layout import Section

_COUNTS = ("waiting", "running", "done", "failed")


def counts_of(state: JobState) -> dict[str, int]:
    return {name: getattr(state, name) for name in _COUNTS}


def progress_line(states: Sequence[JobState]) -> str:
    totals = (f"{sum(getattr(each, name) for each in states)} {name}" for name in _COUNTS)
    hint = next(filter(None, (each.hint for each in states)), None)
    return f"Tasks: {', '.join(totals)}" + (f" ({hint})" if hint else "")


def jobs_section(states: Sequence[JobState]) -> Section:
    return Section(
        "Tasks",
        header=["job", "GPUs", *_COUNTS],
        rows=[
            [each.job.id or each.job.name, *map(str, (each.job.gpus, *counts_of(each).values()))]
            for each in states
        ],
        lines=[f"{each.job.id or each.job.name}: {each.hint}" for each in states if each.hint],
        text_columns=frozenset({0}),
    )

"""What a report says of simulated runs: which they are, and where each figure came from."""

from collections import defaultdict
from collections.abc import Sequence

from profiler.core.figures import LABELS, Figures
from profiler.core.record import Record, SimulationDetails
from profiler.reporting.layout import Section
from profiler.reporting.prediction import ABOUT_BOTH, SOURCES
from profiler.reporting.text import UNKNOWN, show_figure, show_ranges

Numbered = Sequence[tuple[int, Record]]
_SHOWN = (
    "weights_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "kv_cache_bytes",
    "kv_cache_tokens",
)


def about_simulations(numbered: Numbered) -> list[str]:
    numbers = [number for number, record in numbered if record.is_simulated]
    if not numbers:
        return []
    which = (
        "These figures"
        if len(numbers) == len(numbered)
        else f"The figures of #{show_ranges(numbers)}"
    )
    return [
        f"{which} are simulated: the engine's own code ran without a GPU, and nothing was measured."
    ]


def simulated_section(numbered: Numbered) -> Section:
    """Runs share a row where their figures are the same."""
    runs_by_row: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for name in _SHOWN:
        for number, record in numbered:
            if record.is_simulated and getattr(record.figures, name) is not None:
                runs_by_row[_row(name, record)].append(number)
    return Section(
        "Simulated figures",
        header=["figure", "runs", "simulated", "90% interval", "predicted", "from"],
        rows=[[label, show_ranges(runs), *rest] for (label, *rest), runs in runs_by_row.items()],
        lines=[
            "predicted: by kvscope's formulas alone, as `kvscope estimate` gives it.",
            *([ABOUT_BOTH] if any(row[-1] == SOURCES["both"] for row in runs_by_row) else []),
        ],
        text_columns=frozenset({0, 1, 3, 5}),
    )


def _row(name: str, record: Record) -> tuple[str, ...]:
    details = record.simulation or SimulationDetails()
    low, high = (show_figure(name, end) for end in details.interval.get(name, (None, None)))
    return (
        LABELS[name],
        show_figure(name, getattr(record.figures, name)),
        UNKNOWN if low == high else f"{low} to {high}",
        show_figure(name, getattr(record.predicted or Figures(), name)),
        SOURCES[details.sources[name]] if name in details.sources else "log",
    )

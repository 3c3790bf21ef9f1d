"""Puts the panels, their data and plotly.js into one page."""

import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from profiler.analysis.compare.history import histories
from profiler.core.version import VERSION
from profiler.report.history import stepped_first
from profiler.report.html import tables
from profiler.report.html.accuracy import accuracy_panel
from profiler.report.html.findings import findings
from profiler.report.html.history import history_panel
from profiler.report.html.memory import memory_panel
from profiler.report.html.parts import number_runs
from profiler.report.html.sweeps import axes_panel, graphs_panel, swept_axes
from profiler.report.html.timeline import timeline_panel
from profiler.report.html.witnesses import witnesses_panel
from profiler.report.text import printable
from profiler.store import Found

_ASSETS = Path(__file__).parent / "assets"
_MOST_MODELS_NAMED = 2


def html_report(found: Sequence[Found], history_order: str | None, damage: Sequence[str]) -> str:
    runs, common = number_runs(found)
    axes, past = swept_axes(runs), stepped_first(histories(found, history_order))
    panels = [
        tables.limits_panel(runs),
        memory_panel(runs),
        history_panel(past),
        accuracy_panel(runs),
        axes_panel(axes),
        graphs_panel(runs),
        timeline_panel(runs),
        witnesses_panel(runs),
        tables.failures_panel(runs),
        tables.runs_panel(runs, common),
        tables.remarks_panel(runs),
        tables.environment_panel(runs),
    ]
    models = list(dict.fromkeys(run.record.model for run in runs))
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters["data"] = _as_data
    return templates.get_template("page.html").render(
        subject=f"{len(models)} models" if len(models) > _MOST_MODELS_NAMED else ", ".join(models),
        version=VERSION,
        findings=findings(runs, axes, past),
        damage=damage,
        panels=[each for each in panels if not each.is_empty],
        left_out=[each for each in panels if each.is_empty],
        style=Markup((_ASSETS / "page.css").read_text("utf-8")),
        scripts=[
            Markup(get_plotlyjs()),
            *(Markup((_ASSETS / name).read_text("utf-8")) for name in ("lists.js", "charts.js")),
        ],
    )


def _as_data(value: object) -> Markup:
    """JSON that cannot end the script element that holds it."""
    text = json.dumps(value, default=vars, separators=(",", ":"))
    return Markup(text.replace("<", "\\u003c"))

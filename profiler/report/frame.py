"""Records as pandas frames."""

import shlex
from collections.abc import Sequence
from typing import Any

import pandas as pd

from profiler.core.figures import FIGURE_NAMES, Figures, RankFigures
from profiler.core.prediction import Baselines
from profiler.core.record import Record
from profiler.core.settings import SETTING_NAMES
from profiler.core.workload import Workload
from profiler.engines.registry import accounting_of
from profiler.report.graph_overhead import graph_overheads
from profiler.report.text import show_value

_INTEGER_SUFFIXES = ("_bytes", "_blocks", "_tokens", "_per_token")


def relative_error(observed: float | None, predicted: float | None) -> float | None:
    """Positive where the prediction is too high."""
    if observed is None or predicted is None:
        return None
    if observed == 0:
        return 0.0 if predicted == 0 else None
    return (predicted - observed) / abs(observed)


def _every_rank(record: Record) -> list[RankFigures]:
    """A log may show only each stage's first rank. Return nothing if a whole stage is missing."""
    settings = record.settings | record.effective_settings
    shards, stages = (
        count if isinstance(count := settings.get(f"{kind}_parallel_size"), int) else 1
        for kind in ("tensor", "pipeline")
    )
    by_rank = {each.rank: each for each in record.ranks}
    count = max(shards * stages, len(by_rank))
    ranks = [by_rank.get(rank) or by_rank.get(rank - rank % shards) for rank in range(count)]
    return list(filter(None, ranks)) if all(ranks) else []


def observed_need_bytes(record: Record) -> int | None:
    """The memory that one full-length request needs, summed over all ranks."""
    if not accounting_of(record).reserves_pool and record.observed.max_concurrency != 1:
        return None  # its activation grows with the batch, and was not measured for one request
    total = 0.0
    for rank in _every_rank(record):
        if not (rank.weights_bytes and rank.kv_cache_bytes and rank.max_concurrency):
            return None
        if not record.on_cpu and rank.activation_bytes is None:
            return None
        overheads = (
            rank.activation_bytes,
            rank.non_torch_bytes,
            rank.cuda_graph_bytes,
            rank.context_bytes,
        )
        total += rank.weights_bytes + sum(filter(None, overheads))
        total += rank.kv_cache_bytes / rank.max_concurrency
    return round(total) or None


def baseline_errors(record: Record) -> dict[str, float | None]:
    """How far our model and each rule of thumb are from `observed_need_bytes`."""
    need = observed_need_bytes(record)
    if need is None or record.prediction is None or record.prediction.baselines is None:
        return {}
    unobserved = sum(  # compare only the parts that were measured
        getattr(predicted, name) or 0
        for predicted, observed in zip(record.prediction.ranks, _every_rank(record), strict=False)
        for name in ("context_bytes", "non_torch_bytes", "cuda_graph_bytes")
        if getattr(observed, name) is None
    )
    sizes = dict(vars(record.prediction.baselines))
    sizes["model_bytes"] -= unobserved
    return {name: relative_error(need, size) for name, size in sizes.items()}


def run_frame(records: Sequence[Record]) -> pd.DataFrame:
    """One row per run: its settings, then observed, predicted and error for every figure."""
    used = {name for record in records for name in record.settings}
    settings = [name for name in SETTING_NAMES if name in used]
    settings += sorted(used - set(settings))
    rows = [
        _identity(record)
        | {name: _cell(record.settings.get(name)) for name in settings}
        | _figures(record)
        | {
            "graph_engine_bytes": overhead.engine_bytes,
            "graph_sampled_bytes": overhead.sampled_bytes,
            "graph_difference_bytes": overhead.difference_bytes,
        }
        | _workload_and_environment(record)
        for record, overhead in zip(records, graph_overheads(records), strict=True)
    ]
    frame = pd.DataFrame(rows, dtype=object)
    return pd.DataFrame({name: _typed(name, frame[name]) for name in frame.columns})


def figure_frame(records: Sequence[Record]) -> pd.DataFrame:
    """One row per run and figure. `run` is the record's position."""
    rows = [
        (run, record.id, name, observed, predicted, relative_error(observed, predicted), source)
        for run, record in enumerate(records)
        for name in FIGURE_NAMES
        for observed, predicted, source in [_observed_and_predicted(record, name)]
    ]
    columns = ["run", "id", "figure", "observed", "predicted", "error", "source"]
    numbers = dict.fromkeys(("observed", "predicted", "error"), "float64")
    return pd.DataFrame(rows, columns=columns).astype(numbers)


def _observed_and_predicted(
    record: Record, name: str
) -> tuple[float | None, float | None, str | None]:
    predicted = getattr(record.predicted or Figures(), name)
    return getattr(record.observed, name), predicted, record.sources.get(name)


def _identity(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "model": record.model,
        "engine": record.engine,
        "engine_version": record.engine_version,
        "gpu": record.gpu,
        "outcome": record.outcome.value,
        "repeat": record.repeat,
    }


def _cell(value: object) -> object:
    return show_value(value, in_full=True) if isinstance(value, list | dict) else value


def _figures(record: Record) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name in FIGURE_NAMES:
        observed, predicted, _ = _observed_and_predicted(record, name)
        cells[f"observed_{name}"] = observed
        cells[f"predicted_{name}"] = predicted
        cells[f"error_{name}"] = relative_error(observed, predicted)
    errors = baseline_errors(record)
    return cells | {
        "unexplained_bytes": record.unexplained_bytes,
        "observed_need_bytes": observed_need_bytes(record),
        **{f"error_need_{name}": errors.get(name) for name in Baselines.__dataclass_fields__},
    }


_LOAD_COLUMNS = (
    *("completed", "failed", "peak_running", "peak_kv_usage", "preemptions"),
    *("median_first_token_s", "median_latency_s", "max_latency_s", "output_tokens_per_s"),
)


def _workload_and_environment(record: Record) -> dict[str, Any]:
    load = {name: getattr(record.workload_result, name, None) for name in _LOAD_COLUMNS}
    workload = record.workload if isinstance(record.workload, Workload) else None
    seen = record.watch
    asked = {
        "concurrency": workload and workload.concurrency,
        "prompt_lengths": workload and show_value(workload.prompt_tokens, in_full=True),
        "output_tokens": workload and workload.output_tokens,
    }
    return (
        asked
        | load
        | {
            "peak_kv_usage": record.peak_kv_usage,
            **(
                {"peak_running": seen.peak_running, "preemptions": seen.preemptions} if seen else {}
            ),
            "made_by": record.made_by,
            "origin": record.origin,
            "assumed_settings": " ".join(record.assumed_settings) or None,
            "diagnosis": record.diagnosis and record.diagnosis.summary,
            "env": show_value(record.env) if record.env else None,
            "extra_args": shlex.join(record.extra_args) or None,
            "compile_cache": record.compile_cache,
            "sampler": record.sampling.kind if record.sampling else None,
            "driver_version": record.machine.driver_version if record.machine else None,
            "started_at": record.started_at,
            "duration_s": record.duration_s,
            "reason": record.reason,
            "warnings": " ".join(record.warnings) or None,
        }
    )


def _typed(name: str, column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Nullable types keep byte counts exact, and the same in every report."""
    if name.startswith("error_") or name.endswith(("_s", "max_concurrency", "_usage")):
        return column.astype("Float64")
    if name.endswith(_INTEGER_SUFFIXES):
        return column.astype("Int64")
    if name == "started_at":
        return pd.to_datetime(column, utc=True)
    return column.convert_dtypes()

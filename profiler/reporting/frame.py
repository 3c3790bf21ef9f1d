"""Records as pandas frames."""

import shlex
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import pandas as pd

from profiler.core.figures import FIGURE_NAMES, POOL_COUNTS, Figures, Outcome, RankFigures
from profiler.core.prediction import Baselines
from profiler.core.record import Record, WorkloadResult
from profiler.core.settings import SETTING_NAMES
from profiler.core.value_types import as_list
from profiler.core.workload import AnyWorkload, Workload
from profiler.engines.registry import accounting_of
from profiler.reporting.engine_pools import server_columns
from profiler.reporting.graph_overhead import graph_overheads
from profiler.reporting.text import show_value

_INTEGER_SUFFIXES = ("_bytes", "_blocks", "_tokens", "_per_token")
_LOAD_COLUMNS = (
    *("completed", "failed", "peak_running", "peak_kv_usage", "preemptions"),
    *("median_first_token_s", "median_latency_s", "max_latency_s", "output_tokens_per_s"),
)
_WORKLOAD_COLUMNS = (
    *("peak_waiting", "prefix_hit_rate", "predicted_kv_cache_needed_bytes"),
    *("predicted_to_exceed_pool", "duration_s", "start", "output_dir", "reason"),
    "server_kv_cache_used_peak_bytes",
)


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
    if record.engine_count > 1:
        return None  # the ranks of the other engines are not there for that request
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
    settings, has_simulated = _settings_used(records), any(each.is_simulated for each in records)
    rows = [
        _identity(record)
        | {name: _cell(record.settings.get(name)) for name in settings}
        | _figures(record)
        | (_simulated_figures(record) if has_simulated else {})
        | {
            "graph_engine_bytes": overhead.engine_bytes,
            "graph_sampled_bytes": overhead.sampled_bytes,
            "graph_difference_bytes": overhead.difference_bytes,
        }
        | _workload_and_environment(record)
        for record, overhead in zip(records, graph_overheads(records), strict=True)
    ]
    return _typed_frame(rows, settings)


def workload_frame(records: Sequence[Record]) -> pd.DataFrame:
    """One row per workload of each run. Those of a run that never started have no figures."""
    settings, rows = _settings_used(records), []
    for record in records:
        run = (
            _identity(record)
            | {name: _cell(record.settings.get(name)) for name in settings}
            | _additions(record)
            | {"run_outcome": record.outcome.value}
            | {"observed_kv_cache_bytes": record.observed.kv_cache_bytes}
        )
        results = zip_longest(record.workloads, record.workload_results)
        rows += [
            run | {"position": position} | _workload_row(workload, result)
            for position, (workload, result) in enumerate(results)
        ]
    return _typed_frame(rows, settings) if rows else pd.DataFrame(columns=["id", "position"])


def _workload_row(workload: AnyWorkload, result: WorkloadResult | None) -> dict[str, Any]:
    used = "kv_cache_used_peak_bytes"
    observed, predicted = (getattr(result, name, None) for name in (used, f"predicted_{used}"))
    outcome = result.outcome if result else Outcome.SKIPPED
    return {
        "workload": workload.summary,
        **_burst_columns(workload),
        "shared_prefix_tokens": getattr(workload, "shared_prefix_tokens", None),
        "command": None if isinstance(workload, Workload) else shlex.join(workload.command),
        "outcome": outcome.value,
        f"observed_{used}": observed,
        f"predicted_{used}": predicted,
        f"error_{used}": relative_error(observed, predicted) if outcome is Outcome.OK else None,
        **{name: getattr(result, name, None) for name in (*_LOAD_COLUMNS, *_WORKLOAD_COLUMNS)},
    }


def _settings_used(records: Sequence[Record]) -> list[str]:
    used = {name for record in records for name in record.settings}
    return [*(name for name in SETTING_NAMES if name in used), *sorted(used - set(SETTING_NAMES))]


def _typed_frame(rows: Sequence[dict[str, Any]], settings: Sequence[str]) -> pd.DataFrame:
    frame, arguments = pd.DataFrame(rows, dtype=object), set(settings) - set(SETTING_NAMES)
    return pd.DataFrame(
        {
            name: _of_one_type(frame[name]) if name in arguments else _typed(name, frame[name])
            for name in frame.columns
        }
    )


def _of_one_type(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """An engine's argument may be a number in one run and a word in the next."""
    typed = column.convert_dtypes()
    return typed.astype("string") if typed.dtype == object else typed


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
        **server_columns(record),
        "unexplained_bytes": record.unexplained_bytes,
        "observed_need_bytes": observed_need_bytes(record),
        **{f"error_need_{name}": errors.get(name) for name in Baselines.__dataclass_fields__},
    }


def _simulated_figures(record: Record) -> dict[str, Any]:
    figures = record.simulated or Figures()
    pool = record.pool if record.is_simulated else figures
    return {f"simulated_{name}": getattr(figures, name) for name in FIGURE_NAMES} | {
        f"simulated_server_{name}": getattr(pool, name) for name in POOL_COUNTS
    }


def _burst_columns(workload: AnyWorkload | None) -> dict[str, Any]:
    burst = workload if isinstance(workload, Workload) else None
    return {
        "concurrency": burst and burst.concurrency,
        "prompt_lengths": burst and show_value(burst.prompt_tokens, in_full=True),
        "output_tokens": burst and max(as_list(burst.output_tokens)),
        "output_lengths": burst and show_value(as_list(burst.output_tokens), in_full=True),
    }


def _additions(record: Record) -> dict[str, Any]:
    """What the server was given beyond its settings."""
    return {
        "engine_source": record.build_name.source,
        "env": show_value(record.env) if record.env else None,
        "extra_args": shlex.join(record.extra_args) or None,
    }


def _workload_and_environment(record: Record) -> dict[str, Any]:
    load = {name: getattr(record.workload_result, name, None) for name in _LOAD_COLUMNS}
    seen = record.watch
    return (
        _burst_columns(record.workload)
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
            **_additions(record),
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
    if name.startswith("error_") or name.endswith(("_s", "max_concurrency", "_usage", "_rate")):
        return column.astype("Float64")
    if name.endswith(_INTEGER_SUFFIXES):
        return column.astype("Int64")
    if name == "started_at":
        return pd.to_datetime(column, utc=True)
    return column.convert_dtypes()

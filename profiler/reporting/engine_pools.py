"""The KV pools of a data-parallel server: each engine's, and their sum."""

from collections.abc import Sequence
from typing import Any

from profiler.core.figures import LABELS, POOL_COUNTS, Pool
from profiler.core.record import Record
from profiler.reporting.labels import run_number
from profiler.reporting.layout import Section
from profiler.reporting.text import show_figure

_SHOWN = (
    "kv_cache_bytes",
    "kv_cache_blocks",
    "kv_cache_tokens",
    "max_concurrency",
    "kv_cache_used_peak_bytes",
)


def engine_pools_section(numbered: Sequence[tuple[int, Record]]) -> Section:
    return Section(
        "Data-parallel engines",
        header=["#", "engine", *map(LABELS.__getitem__, _SHOWN)],
        rows=[
            [
                run_number(number, record),
                str(engine),
                *(show_figure(name, getattr(pool, name)) for name in _SHOWN),
            ]
            for number, record in numbered
            if record.server_pool and record.server_pool != Pool()
            for engine, pool in [("all", record.server_pool), *enumerate(record.engine_pools)]
        ],
        lines=[
            "Sizes here cover all of an engine's devices. Other sizes are per device, and KV in "
            "use is then the fullest engine's. A request must fit in one engine."
        ],
    )


def server_columns(record: Record) -> dict[str, Any]:
    """The whole server's capacity, so that runs with any number of engines can be compared."""
    measured = Pool() if record.is_simulated else record.pool
    counts = {f"server_{name}": getattr(measured, name) for name in POOL_COUNTS}
    return {"engine_count": record.engine_count} | counts

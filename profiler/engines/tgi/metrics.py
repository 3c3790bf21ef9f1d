"""Reads TGI's Prometheus page, which has no gauge of memory or of KV use."""

from profiler.core.evidence import LoadReading
from profiler.engines.prometheus import samples_in

_RUNNING = "tgi_batch_current_size"


def read_load(page: str) -> LoadReading:
    """The gauge appears with the first request. Raises ValueError if it is malformed."""
    sizes = [sample.value for sample in samples_in(page, (_RUNNING,))]
    return LoadReading(running=round(sum(sizes)) if sizes else None)

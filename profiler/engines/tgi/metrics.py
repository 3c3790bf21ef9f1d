"""Reads TGI's Prometheus page, which has no gauge of memory or of KV use."""

from prometheus_client.parser import text_string_to_metric_families

from profiler.core.evidence import LoadReading

_RUNNING = "tgi_batch_current_size"


def read_load(page: str) -> LoadReading:
    """The gauge appears with the first request. Raises ValueError if it is malformed."""
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(_RUNNING))
    sizes = [
        sample.value
        for family in text_string_to_metric_families(wanted)
        for sample in family.samples
        if sample.name == _RUNNING
    ]
    return LoadReading(running=round(sum(sizes)) if sizes else None)

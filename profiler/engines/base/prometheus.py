"""Picks samples from a Prometheus page."""

from collections.abc import Iterator

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples_in(page: str, names: tuple[str, ...]) -> Iterator[Sample]:
    """Raises ValueError if one of their lines is malformed."""
    # The page is polled under load, so only the few wanted lines go to the parser.
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(names))
    for family in text_string_to_metric_families(wanted):
        yield from (sample for sample in family.samples if sample.name in names)

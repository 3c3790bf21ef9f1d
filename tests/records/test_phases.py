"""A step in the samples belongs to the right phase, although a log line falls between two."""

import pytest

from profiler.core.evidence import Mark
from profiler.core.figures import Phase
from profiler.core.samples import Series
from profiler.core.units import MIB
from profiler.records.interpret import _split_into_phases

MARKS = [
    Mark(time_s=0, phase=Phase.KV_ALLOCATION),
    Mark(time_s=1.005, phase=Phase.GRAPH_CAPTURE),
    Mark(time_s=2.005, phase=Phase.WARMUP),
]


@pytest.mark.parametrize(
    ("before_the_line", "after_the_line"),
    [(5000, 5040), (3000, 5000), (5600, 5000)],
    ids=["the capture began", "the pool was finished", "torch's cache was emptied"],
)
def test_the_start_of_graph_capture(before_the_line, after_the_line):
    used = [1000, before_the_line, after_the_line, 5100, 5100]
    series = Series([0, 1, 1.01, 2, 3], [each * MIB for each in used])
    pool, capture, _ = _split_into_phases(series, 0, MARKS, 3)
    assert (pool.step_bytes, capture.step_bytes) == (4000 * MIB, 100 * MIB)

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from profiler.capture.sampler.child import Recorder
from profiler.core.samples import Series, read_samples


def record(path, ids, rounds, origin=0.0):
    recorder = Recorder(path, ids, origin)
    for now, readings in rounds:
        recorder.add(now, readings)
    recorder.store_latest()
    recorder.flush()
    return read_samples(path)


stretches = st.lists(
    st.tuples(
        st.lists(st.sampled_from([None, 0, 5, 9]), min_size=2, max_size=2), st.integers(1, 4)
    ),
    min_size=1,
    max_size=6,
)


@given(stretches)
@settings(max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
def test_the_file_answers_as_every_reading_would(tmp_path, stretches):
    rows = [readings for readings, length in stretches for _ in range(length)]
    times_s = [tick / 2 for tick in range(len(rows))]
    stored = record(tmp_path / "samples.csv", ["a", "b"], zip(times_s, rows, strict=True))
    moments = [quarter / 4 for quarter in range(-1, 2 * len(rows) + 1)]
    for column, series in enumerate(stored.values()):
        full = Series(times_s, [row[column] for row in rows])
        for t in moments:
            assert series.before(t) == full.before(t)
            assert series.after(t) == full.after(t)
            assert series.peak(t, t + 0.75) == full.peak(t, t + 0.75)


def test_a_stall_is_a_gap_even_if_nothing_changed_across_it(tmp_path):
    series = record(tmp_path / "samples.csv", ["a"], [(101, [7]), (105, [7])], origin=100)["a"]
    assert [series.before(t) for t in (1, 3, 5)] == [7, None, 7]
    assert (series.after(3), series.peak(2, 4)) == (None, None)


def test_ten_minutes_on_eight_gpus_make_a_small_file(tmp_path):
    path = tmp_path / "samples.csv"
    # Each device changes once a second, and no two at the same moment.
    rounds = (
        (tick / 100, [2**36 + (tick + 12 * gpu) // 100 for gpu in range(8)])
        for tick in range(60_000)
    )
    stored = record(path, list("abcdefgh"), rounds)
    assert stored["a"].before(300.5) == 2**36 + 300
    assert path.stat().st_size < 300_000

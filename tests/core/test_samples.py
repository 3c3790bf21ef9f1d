import pytest

from profiler.core.errors import InputError
from profiler.core.samples import Series, read_samples

# Flat at 10 until 2, a spike at 3, failed reads from 5 to 7, then flat at 20.
SERIES = Series([1, 2, 3, 4, 5, 7, 8, 10], [10, 10, 90, 30, None, None, 20, 20])


@pytest.mark.parametrize(
    ("t", "before", "after"),
    [
        (0, None, 10),
        (1, 10, 10),
        (1.5, 10, 10),
        (2.5, 10, 90),
        (3, 90, 90),
        (4.5, 30, None),
        (6, None, None),
        (7.5, None, 20),
        (10, 20, 20),
        (10.1, None, None),
    ],
)
def test_readings_around_a_moment(t, before, after):
    assert (SERIES.before(t), SERIES.after(t)) == (before, after)


@pytest.mark.parametrize(
    ("window", "peak"),
    [
        ((), 90),
        ((3, 3), 90),
        ((3.5,), 30),
        ((8.5, 9.5), 20),
        ((5, 7), None),
        ((5.5, 6.5), None),
        ((2.2, 2.8), None),
        ((11, 12), None),
        ((9.5, 8.5), None),
    ],
)
def test_peak_counts_only_readings_inside_the_window(window, peak):
    assert SERIES.peak(*window) == peak


def test_an_empty_series_knows_nothing():
    series = Series([], [])
    assert (series.before(1), series.after(1), series.peak()) == (None, None, None)


def test_empty_cells_repeat_and_a_cut_last_line_is_dropped(tmp_path):
    path = tmp_path / "samples.csv"
    path.write_text("time_s,GPU-a,GPU-b\n0.1,5,?\n0.2,,\n0.3,?,7\n0.4,0,\n0.5,12,34")
    times_s = [0.1, 0.2, 0.3, 0.4]
    assert read_samples(path) == {
        "GPU-a": Series(times_s, [5, 5, None, 0]),
        "GPU-b": Series(times_s, [None, None, 7, 7]),
    }


def test_a_sampler_that_wrote_nothing_gives_no_series(tmp_path):
    path = tmp_path / "samples.csv"
    assert read_samples(path) == {}
    path.write_text("time_s,ho")
    assert read_samples(path) == {}


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("name,size\n", 1),
        ("time_s,host\n0.1,\n", 2),
        ("time_s,host\n0.1,1\n0.2,many\n", 3),
        ("time_s,host\n0.1,1,2\n", 2),
    ],
)
def test_damage_is_reported_with_its_line(tmp_path, text, line):
    path = tmp_path / "samples.csv"
    path.write_text(text)
    with pytest.raises(InputError, match=f"samples.csv:{line}:"):
        read_samples(path)

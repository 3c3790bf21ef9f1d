import pytest

from profiler.core.units import (
    format_bytes,
    parse_bool,
    parse_bytes,
    parse_count,
    parse_fraction,
    parse_seconds,
)

READINGS = {
    parse_count: {
        4096: 4096,
        2048.0: 2048,
        " 4,096 ": 4096,
        "4_096": 4096,
        "32k": 32_000,
        "32K": 32_768,
        "25.6k": 25_600,
        "1M": 2**20,
        "1e3": 1000,
        "-1": -1,
    },
    parse_bytes: {
        "1GiB": 2**30,
        "1 gib": 2**30,
        "1Gi": 2**30,
        "1G": 2**30,
        "1GB": 10**9,
        "1g": 10**9,
        "1.5MiB": 3 * 2**19,
        "512B": 512,
        1e16: 10**16,
    },
    parse_fraction: {0.9: 0.9, ".9": 0.9, "90%": 0.9, "92.5 %": 0.925, 1e-05: 1e-05},
    parse_seconds: {90: 90, "90s": 90, "10m": 600, "10 min": 600, "1.5h": 5400},
    parse_bool: {True: True, "Yes": True, "ON": True, "false": False, "no": False},
}
NO_NUMBERS = ["", "many", "nan", float("inf"), "9" * 100, "1,5", True, None, [1], {"a": 1}]


@pytest.mark.parametrize(
    ("parse", "written", "meant"),
    [(parse, *reading) for parse, readings in READINGS.items() for reading in readings.items()],
)
def test_values_as_people_type_them(parse, written, meant):
    assert parse(written) == meant


@pytest.mark.parametrize("parse", [parse_count, parse_bytes, parse_fraction, parse_seconds])
def test_what_is_no_number_is_refused(parse):
    for written in NO_NUMBERS:
        with pytest.raises(ValueError, match=r"^expected a .* such as"):
            parse(written)


@pytest.mark.parametrize(
    ("parse", "written"),
    [
        (parse_count, "1.5"),
        (parse_count, "4KB"),
        (parse_count, "0,900"),
        (parse_bytes, "0.5"),
        (parse_bytes, "1 gigabyte"),
        (parse_fraction, "1k"),
        (parse_seconds, "5ms"),
        (parse_bool, "maybe"),
    ],
)
def test_a_wrong_unit_is_refused_and_shown(parse, written):
    with pytest.raises(ValueError, match=f"got '{written}'"):
        parse(written)


@pytest.mark.parametrize(
    ("size", "shown"),
    [(0, "0 B"), (1023, "1,023 B"), (1536, "1.5 KiB"), (2**20, "1.0 MiB"), (-(2**31), "-2.00 GiB")],
)
def test_format_bytes(size, shown):
    assert format_bytes(size) == shown

"""What differed between two runs, apart from their figures."""

from typing import NamedTuple

from profiler.analysis.compare.repeats import Repeats
from profiler.core.record import Record
from profiler.core.units import GIB

_OWN_VERSION = "kvscope"


class Difference(NamedTuple):
    name: str
    base: object
    new: object
    kind: str
    """`asked`, `default` for a setting that the engine chose, or `environment`."""


def differences_between(base: Repeats, new: Repeats) -> list[Difference]:
    old, now = base.typical, new.typical
    asked = [
        Difference(name, base.asked.get(name), new.asked.get(name), "asked")
        for name in {**base.asked, **new.asked}
        if base.asked.get(name) != new.asked.get(name)
    ]
    named = {each.name for each in asked}
    chosen = _known_and_unequal(_chosen(old), _chosen(now), "default")
    environment = _known_and_unequal(_environment(old), _environment(now), "environment")
    return [*environment, *asked, *(each for each in chosen if each.name not in named)]


def _known_and_unequal(
    old: dict[str, object], now: dict[str, object], kind: str
) -> list[Difference]:
    """What one side does not show may well be the same."""
    return [
        Difference(name, value, now[name], kind)
        for name, value in old.items()
        if None not in (value, now.get(name)) and value != now[name]
    ]


def _chosen(record: Record) -> dict[str, object]:
    """The prediction holds the defaults of that release, which a log need not print."""
    defaults = record.prediction.settings if record.prediction else {}
    shown = {name: value for name, value in defaults.items() if name not in record.assumed_settings}
    return shown | record.effective_settings


def _environment(record: Record) -> dict[str, object]:
    machine, total = record.machine, record.gpu_total_bytes
    return {
        record.engine: record.engine_version,
        **{name: text for name, text in record.versions.items() if name != _OWN_VERSION},
        "driver": machine and machine.driver_version,
        "driver's CUDA": machine and machine.cuda_version,
        "GPU total": total and f"{total / GIB:.2f} GiB",
        "CPU": machine.cpu if machine and record.on_cpu else None,
        "compile cache": record.compile_cache,
    }

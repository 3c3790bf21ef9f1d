"""The engines that kvscope has. A new one is a line in `ENGINES`."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from profiler.core.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from profiler.core.record import Record
    from profiler.engines.base import Engine
    from profiler.engines.base.model import Accounting
    from profiler.engines.base.simulation import Simulator

ENGINES = {
    "vllm": "profiler.engines.vllm.engine:Vllm",
    "tgi": "profiler.engines.tgi.engine:Tgi",
    "transformers": "profiler.engines.transformers.engine:Transformers",
}
"""By name, where the engine's class is. A log or a server is tried against them in this order."""


@cache
def get_engine(name: str) -> "Engine":
    if name not in ENGINES:
        raise InputError(f"There is no engine {name[:60]!r}. {did_you_mean(name, ENGINES)}")
    engine: Engine = resolve_name(ENGINES[name])()
    return engine


def all_engines() -> "list[Engine]":
    return [get_engine(name) for name in ENGINES]


def simulator_of(engine_name: str) -> "Simulator":
    engine = get_engine(engine_name)
    if engine.simulator is None:
        able = " and ".join(each.title for each in all_engines() if each.simulator)
        raise InputError(f"Only {able} can be simulated, not {engine.title}. Leave out --simulate.")
    return engine.simulator


def accounting_of(record: "Record") -> "Accounting":
    return get_engine(record.engine).memory_model.accounting(record)

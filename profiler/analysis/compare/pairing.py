"""Which runs are the same configuration, and what differs between two that are compared."""

import json
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from statistics import median_low
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from profiler.analysis.compare.capacity import capacity_of
from profiler.core.build import BuildName
from profiler.core.errors import InputError, did_you_mean
from profiler.core.figures import Outcome, Phase
from profiler.core.record import Record
from profiler.core.spec import LIMIT
from profiler.core.thresholds import CAPACITY
from profiler.core.units import GIB
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.core.workload import Workload
from profiler.engines.registry import get_engine
from profiler.hardware import find_gpu

Asked = Mapping[str, object]

SIMULATED = "simulated"
"""The key that keeps simulated runs apart from measured ones. It cannot be ignored."""
_OTHER_KEYS = ("model", "engine", "gpu", "env", "extra_args", "workload", "compile_cache")
_SAME_AS_UNSET = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "decode_context_parallel_size": 1,
    "prefill_context_parallel_size": 1,
    "enable_expert_parallel": False,
    "dtype": "auto",
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "enforce_eager": False,
    "trust_remote_code": False,
    "compile_cache": "shared",
}
"""In every release. A default that changes between releases is not here."""
_OWN_VERSION = "kvscope"
_BUILD_KEYS = ("engine_version", "image", "install")
"""Runs are never paired by these, so ignoring them changes nothing."""
_KEY_ALIASES = {"hardware": "gpu", "device": "gpu", "workloads": "workload"}


def lists_workloads(record: Record) -> bool:
    """Whether its workloads are reported and compared one by one.

    One burst with no shared prefix and one answer length counts as an attribute of the run.
    """
    first = record.workload
    if len(record.workloads) == 1 and isinstance(first, Workload):
        return bool(first.shared_prefix_tokens) or not isinstance(first.output_tokens, int)
    return bool(record.workloads)


def did_start(record: Record) -> bool:
    """The failure of one workload in a list leaves the figures of the start as good as any."""
    return record.outcome is Outcome.OK or (
        lists_workloads(record) and _failed_in_a_workload(record)
    )


def was_ready(record: Record) -> bool:
    """Whether the server started, whatever became of it afterwards."""
    is_late = record.last_phase in (Phase.IDLE, Phase.WORKLOAD, Phase.SHUTDOWN)
    return did_start(record) or record.outcome is Outcome.OOM_SERVING or is_late


def is_ours(record: Record) -> bool:
    """Whether kvscope started it, and so knows all that it was started with."""
    return record.made_by == "run" or (record.is_simulated and record.origin is None)


def _failed_in_a_workload(record: Record) -> bool:
    return any(each.outcome is record.outcome for each in record.workload_results)


def asked_of(record: Record) -> dict[str, object]:
    asked = {
        "model": record.model,
        "engine": record.engine,
        "gpu": _usual_name(record.gpu) if record.gpu else record.device,
        **record.settings,
        **{f"env.{name}": value for name, value in record.env.items()},
        "extra_args": shlex.join(record.extra_args) or None,
        "workload": None
        if lists_workloads(record)
        else record.workload and record.workload.summary,
        "compile_cache": record.compile_cache_requested,
        SIMULATED: record.is_simulated or None,
    }
    if record.search:  # the value is then a result
        asked |= {record.search.setting: None, "find": record.search.setting}
    return {
        name: value
        for name, value in asked.items()
        if value is not None and value != _SAME_AS_UNSET.get(name)
    }


def in_effect(record: Record, name: str) -> object:
    """A setting's value, also where it was left at its default. None if that is unknown."""
    predicted = record.prediction.settings if record.prediction else {}
    values = (each.get(name) for each in (record.settings, record.effective_settings, predicted))
    return next((each for each in values if each not in (None, "auto")), _SAME_AS_UNSET.get(name))


@cache
def _usual_name(gpu: str) -> str:
    """`--gpu h100` and NVML's name for the same card are one GPU."""
    with suppress(InputError):
        return find_gpu(gpu).name
    return gpu


def run_key(asked: Asked) -> str:
    return json.dumps(asked, sort_keys=True)


def start_key(record: Record, ignored: frozenset[str]) -> str:
    """Equal for runs that start the server in the same way, whatever their workloads."""
    return run_key(without(asked_of(record), ignored | {"workload"}))


def without(asked: Asked, ignored: frozenset[str], within: str = "") -> dict[str, object]:
    """A dotted key names a variable, or one value of a nested argument."""
    kept = {
        name: without(value, ignored, f"{within}{name}.") if isinstance(value, dict) else value
        for name, value in asked.items()
        if within + name not in ignored and (within + name).partition(".")[0] not in ignored
    }
    return {name: value for name, value in kept.items() if value != {}}


def parse_ignored(keys: Iterable[str]) -> frozenset[str]:
    """Each item may hold several keys, with commas between them."""
    table = get_engine(DEFAULT_ENGINE).arguments
    known = {*_OTHER_KEYS, *_BUILD_KEYS, *table.names, *table.types}
    ignored = set()
    for key in filter(None, (part.strip() for each in keys for part in each.split(","))):
        name = key if key.startswith("env.") else table.name_of(key)
        name = _KEY_ALIASES.get(name, name)
        if not (name in known or key.startswith("env.") or table.type_of(name)):
            raise InputError(f"--ignore: runs have no key '{key}'. {did_you_mean(name, known)}")
        ignored.add(name)
    return frozenset(ignored)


@cache
def release_order(version: str | None) -> Version:
    """An unknown version comes first. Commits have no order, so they stay as they were measured."""
    try:
        return Version(Version(version or "0").public)
    except InvalidVersion:
        return Version("0")


@dataclass(frozen=True)
class Repeats:
    asked: Asked
    records: Sequence[Record]
    by_workload: bool = False
    """Each workload is judged by itself, so a server that one of them killed did start."""

    @property
    def version(self) -> str | None:
        return self.records[0].engine_version

    @property
    def build(self) -> BuildName:
        return self.records[0].build_name

    @cached_property
    def variant(self) -> str:
        return _variant(self.asked, self.records[0])

    def did_start(self, record: Record) -> bool:
        return record.outcome is Outcome.OK or (self.by_workload and _failed_in_a_workload(record))

    @property
    def started(self) -> list[Record]:
        return list(filter(self.did_start, self.records))

    def has_capacity(self, record: Record) -> bool:
        """A log that was cut short may still state the pool, and so does a server that died."""
        counts = self.did_start(record) or was_ready(record) or record.outcome is Outcome.INCOMPLETE
        return counts and capacity_of(record) is not None

    @cached_property
    def with_capacity(self) -> list[Record]:
        """The smallest first."""
        known = filter(self.has_capacity, self.records)
        return sorted(known, key=tokens_of)

    @property
    def sized(self) -> Sequence[Record]:
        """Those whose figures count: the ones that started, if any did."""
        return self.started or self.with_capacity or self.records

    @cached_property
    def typical(self) -> Record:
        """The one of median capacity. It is a real run, so its figures add up."""
        if len(self.records) == 1:
            return self.records[0]
        known = [each for each in self.sized if capacity_of(each)] or self.sized
        ordered = sorted(known, key=tokens_of)
        return ordered[(len(ordered) - 1) // 2]

    def values(self, figure: str) -> list[float]:
        return [value for each in self.sized if (value := figure_of(each, figure)) is not None]

    def median(self, figure: str) -> float | None:
        return median_low(values) if (values := self.values(figure)) else None

    def spread(self, figure: str) -> float:
        values = self.values(figure) if len(self.records) > 1 else []
        return max(values) - min(values) if values else 0

    def in_cache_state(self, state: str) -> "Repeats":
        """Without the starts that were in another state. Failures stay."""
        kept = (r for r in self.records if r.compile_cache == state or not self.did_start(r))
        return replace(self, records=list(kept))


def figure_of(record: Record, figure: str) -> float | None:
    if figure == CAPACITY:
        return capacity.tokens if (capacity := capacity_of(record)) else None
    if figure == LIMIT:
        return record.search.limit if record.search else None
    value: float | None = getattr(record.figures, figure)
    return value


def tokens_of(record: Record) -> float:
    return figure_of(record, CAPACITY) or 0


def _variant(asked: Asked, record: Record) -> str:
    """A log may hide its settings and its GPU, but starts on other budgets are no repeats."""
    sizes = () if is_ours(record) else (record.figures.budget_bytes, record.gpu_total_bytes)
    return " ".join([run_key(asked), *(f"{(size or 0) / GIB:.1f}" for size in sizes if size)])


def group_repeats(
    records: Iterable[Record], is_listed: Callable[[Record], bool] = lambda _: False
) -> list[Repeats]:
    """A run that lists workloads, or that `is_listed` picks, is grouped by its start alone."""
    groups: dict[tuple[str, BuildName], tuple[Asked, list[Record]]] = {}
    for record in records:
        if record.search and not record.search.conclusion:
            continue  # a try on the way to a limit
        asked = asked_of(record)
        if is_listed(record):
            asked.pop("workload", None)
        groups.setdefault((_variant(asked, record), record.build_name), (asked, []))[1].append(
            record
        )
    return [
        Repeats(asked, runs, any(map(lists_workloads, runs)) or is_listed(runs[0]))
        for asked, runs in groups.values()
    ]


def in_like_cache_state(base: Repeats, new: Repeats) -> tuple[Repeats, Repeats]:
    """The first repeat often compiles, and its smaller pool is no noise."""
    old, now = ({each.compile_cache for each in side.started} for side in (base, new))
    shared = next((state for state in ("warm", "cold") if state in old & now), None)
    if shared and len(old | now) > 1:
        return base.in_cache_state(shared), new.in_cache_state(shared)
    return _warm_if_mixed(base, old), _warm_if_mixed(new, now)


def _warm_if_mixed(side: Repeats, states: set[str | None]) -> Repeats:
    return side.in_cache_state("warm") if {"warm", "cold"} <= states else side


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
        "build": record.build_name.source,
        "driver": machine and machine.driver_version,
        "driver's CUDA": machine and machine.cuda_version,
        "GPU total": total and f"{total / GIB:.2f} GiB",
        "CPU": machine.cpu if machine and record.on_cpu else None,
        "compile cache": record.compile_cache,
        **{name: value for name, value in record.detected_env.items() if name not in record.env},
    }

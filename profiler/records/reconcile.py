"""Chooses each figure from the most trusted source that reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from profiler.core.figures import FIGURE_NAMES, RESIDENT, Figures, RankFigures
from profiler.core.readings import Readings
from profiler.core.units import GIB, format_bytes

SAMPLERS = ("nvml", "host")
# A step in the samples also holds whatever else was allocated then, so it is only a check.
_TAKEN_FROM_SAMPLES = ("device_peak_bytes",)
_LOG_ROUNDING_BYTES = 0.021 * GIB
"""The log prints 0.01 GiB, and some figures are the difference of two."""


@dataclass
class Findings:
    observed: dict[str, int | float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    by_source: dict[str, dict[str, int | float]] = field(default_factory=dict)

    @property
    def unexplained_bytes(self) -> int | None:
        if not {"device_peak_bytes", "weights_bytes", "kv_cache_bytes"} <= self.observed.keys():
            return None
        explained = sum(self.observed.get(name, 0) for name in RESIDENT)
        return int(self.observed["device_peak_bytes"] - explained)


def combine(readings: Mapping[str, Readings]) -> Readings:
    """Merge all that the sources report besides figures. The most trusted source wins."""
    combined = Readings(warnings=[text for each in readings.values() for text in each.warnings])
    for each in reversed(list(readings.values())):
        combined.settings |= each.settings
        combined.env |= each.env
        combined.versions |= each.versions
        combined.not_applicable |= each.not_applicable
        combined.compile_cache = each.compile_cache or combined.compile_cache
        combined.usable_blocks = each.usable_blocks or combined.usable_blocks
        if each.peak_kv_usage is not None:
            combined.peak_kv_usage = each.peak_kv_usage
    return combined


def reconcile_ranks(
    readings: Mapping[str, Readings], ranks_per_stage: int, device_count: int | None
) -> dict[int, Findings]:
    """Choose the figures of each rank that is known to exist."""
    ranks = set(range(device_count or 0)) | {limiting_rank(readings)}
    ranks |= {rank.rank for each in readings.values() for rank in each.ranks}
    return {rank: findings_for(rank, readings, ranks_per_stage) for rank in sorted(ranks)}


def limiting_rank(readings: Mapping[str, Readings]) -> int:
    for each in readings.values():
        if each.limiting_rank is not None:
            return each.limiting_rank
    ranks = readings["log"].ranks if "log" in readings else []
    sized = [each for each in ranks if each.kv_cache_bytes is not None] or ranks[:1]
    return min(sized, key=lambda each: each.kv_cache_bytes or 0).rank if sized else 0


def findings_for(rank: int, readings: Mapping[str, Readings], ranks_per_stage: int) -> Findings:
    findings = Findings()
    for source, each in readings.items():
        figures = _figures_of(rank, each, 1 if source in SAMPLERS else ranks_per_stage)
        if figures:
            findings.by_source[source] = figures
        for name, value in figures.items():
            if name not in findings.observed and (
                source not in SAMPLERS or name in _TAKEN_FROM_SAMPLES
            ):
                findings.observed[name] = value
                findings.sources[name] = source
    _add_used_bytes(findings, readings)
    return findings


def _figures_of(rank: int, readings: Readings, ranks_per_stage: int) -> dict[str, int | float]:
    """The log prints some lines for a stage's first rank only; its other ranks are alike."""
    by_rank = {figures.rank: figures.known() for figures in readings.ranks}
    figures = by_rank.get(rank - rank % ranks_per_stage, {}) | by_rank.get(rank, {})
    figures |= Figures.of(readings.shared).known()
    return {name: value for name, value in figures.items() if name != "rank"}


def _add_used_bytes(findings: Findings, readings: Mapping[str, Readings]) -> None:
    for source, each in readings.items():
        if each.peak_kv_usage is not None:
            used = _used_bytes(findings, each.peak_kv_usage, each.usable_blocks)
            if used is not None:
                findings.observed["kv_cache_used_peak_bytes"] = used
                findings.sources["kv_cache_used_peak_bytes"] = source
            return


def used_bytes(readings: Mapping[str, Readings], usage: float) -> int | None:
    """What a share of the pool comes to on the limiting rank."""
    findings = findings_for(limiting_rank(readings), readings, 1)
    return _used_bytes(findings, usage, combine(readings).usable_blocks)


def _used_bytes(findings: Findings, usage: float, usable_blocks: int | None) -> int | None:
    figures = RankFigures.of(findings.observed | {"rank": 0})
    pool, blocks = figures.kv_cache_bytes or 0, figures.kv_cache_blocks
    if pool <= 0:
        return None
    if usable_blocks and blocks:
        return round(round(usage * usable_blocks) * (figures.kv_block_bytes or pool / blocks))
    return round(usage * pool)


def disagreements(findings: Findings) -> list[str]:
    """Return a warning wherever two of the engine's sources differ by more than rounding."""
    found = []
    for source, figures in findings.by_source.items():
        for name in FIGURE_NAMES:
            # The log gives the memory available for the pool, which a rank need not fill.
            if source in SAMPLERS or name not in figures or name == "kv_cache_bytes":
                continue
            chosen, is_size = findings.observed[name], name.endswith("_bytes")
            if abs(figures[name] - chosen) > (_LOG_ROUNDING_BYTES if is_size else 0.006):
                show = format_bytes if is_size else "{:,}".format
                found.append(
                    f"The sources disagree on {name}: {findings.sources[name]} says "
                    f"{show(chosen)}, and {source} says {show(figures[name])}."
                )
    return found

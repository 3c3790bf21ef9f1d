"""Chooses each figure from the most trusted witness that speaks of it."""

from dataclasses import dataclass, field

from profiler.core.evidence import Testimony
from profiler.core.figures import FIGURE_NAMES, RESIDENT, Figures, RankFigures
from profiler.core.units import GIB, format_bytes

SAMPLERS = ("nvml", "host")
# A step in the samples also holds whatever else was allocated then, so it only corroborates.
_TAKEN_FROM_SAMPLES = ("device_peak_bytes",)
_LOG_ROUNDING_BYTES = 0.021 * GIB
"""The log prints 0.01 GiB, and some figures are the difference of two."""


@dataclass
class Findings:
    observed: dict[str, int | float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    witnesses: dict[str, dict[str, int | float]] = field(default_factory=dict)

    @property
    def unexplained_bytes(self) -> int | None:
        if not {"device_peak_bytes", "weights_bytes", "kv_cache_bytes"} <= self.observed.keys():
            return None
        explained = sum(self.observed.get(name, 0) for name in RESIDENT)
        return int(self.observed["device_peak_bytes"] - explained)


def limiting_rank(testimonies: dict[str, Testimony]) -> int:
    for testimony in testimonies.values():
        if testimony.limiting_rank is not None:
            return testimony.limiting_rank
    logged = [each for each in testimonies["log"].ranks if each.kv_cache_bytes is not None]
    return min(logged, key=lambda each: each.kv_cache_bytes or 0).rank if logged else 0


def findings_for(rank: int, testimonies: dict[str, Testimony], ranks_per_stage: int) -> Findings:
    findings = Findings()
    for witness, testimony in testimonies.items():
        said = _said_of(rank, testimony, 1 if witness in SAMPLERS else ranks_per_stage)
        if said:
            findings.witnesses[witness] = said
        for name, value in said.items():
            if name not in findings.observed and (
                witness not in SAMPLERS or name in _TAKEN_FROM_SAMPLES
            ):
                findings.observed[name] = value
                findings.sources[name] = witness
    _add_used_bytes(findings, testimonies)
    return findings


def _said_of(rank: int, testimony: Testimony, ranks_per_stage: int) -> dict[str, int | float]:
    """The log prints some lines for a stage's first rank only; its other ranks are alike."""
    by_rank = {figures.rank: figures.known() for figures in testimony.ranks}
    said = by_rank.get(rank - rank % ranks_per_stage, {}) | by_rank.get(rank, {})
    said |= Figures.of(testimony.shared).known()
    return {name: value for name, value in said.items() if name != "rank"}


def _add_used_bytes(findings: Findings, testimonies: dict[str, Testimony]) -> None:
    used_blocks = testimonies["metrics"].used_blocks if "metrics" in testimonies else None
    figures = RankFigures.of(findings.observed | {"rank": 0})
    if used_blocks is None or not figures.kv_cache_blocks or not figures.kv_cache_bytes:
        return
    block_bytes = figures.kv_block_bytes or figures.kv_cache_bytes / figures.kv_cache_blocks
    findings.observed["kv_cache_used_peak_bytes"] = round(used_blocks * block_bytes)
    findings.sources["kv_cache_used_peak_bytes"] = "metrics"


def disagreements(findings: Findings) -> list[str]:
    """Where the engine's own accounts differ by more than their rounding explains."""
    found = []
    for witness, said in findings.witnesses.items():
        for name in FIGURE_NAMES:
            # The log gives the memory available for the pool, which a rank need not fill.
            if witness in SAMPLERS or name not in said or name == "kv_cache_bytes":
                continue
            chosen, is_size = findings.observed[name], name.endswith("_bytes")
            if abs(said[name] - chosen) > (_LOG_ROUNDING_BYTES if is_size else 0.006):
                show = format_bytes if is_size else "{:,}".format
                found.append(
                    f"The witnesses disagree on {name}: {findings.sources[name]} says "
                    f"{show(chosen)}, and {witness} says {show(said[name])}."
                )
    return found

"""How far a simulated start can be trusted: each figure's source, its interval, and warnings."""

from collections.abc import Iterator
from dataclasses import replace

from profiler.core.figures import Outcome, RankFigures
from profiler.core.prediction import FigureSource, Prediction, Risk, RiskKind
from profiler.core.units import GIB, format_bytes
from profiler.engines.base.simulation import Message
from profiler.engines.vllm.releases import SIMULATED_RELEASES, BudgetRule, release_of
from profiler.engines.vllm.simulation.overheads import Calibrated
from profiler.engines.vllm.sizing.margins import calibrated_margins
from profiler.engines.vllm.sizing.overheads import expert_workspace_bytes
from profiler.engines.vllm.sizing.uncertainty import (
    UNMEASURED_PEAK_SHARE,
    room_for_features,
)

_POOL_FIGURES = ("kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens", "max_concurrency")
_UNSEEN_ENCODER_BYTES = 2 * GIB
"""Judgement: what an encoder may add to the peak when it could not run and has no formula."""
_FORWARD_PASSES = {"profile": "profile run", "warmup": "warm-up"}


def sources_of(
    figures: RankFigures, stage: Message, calibrated: Calibrated, index: int
) -> dict[str, FigureSource]:
    sources: dict[str, FigureSource] = dict.fromkeys(figures.known(), "simulation")
    sources |= dict.fromkeys(("cuda_graph_bytes", "cuda_graph_estimate_bytes"), "calibration")
    is_mixed = calibrated.resolved.budget_rule is BudgetRule.CONSUMED
    sources["non_torch_bytes"] = "both" if is_mixed else "calibration"
    if figures.budget_bytes is not None:
        sources |= dict.fromkeys(_POOL_FIGURES, "both")
    added = calibrated.overheads[index]
    if stage["failed_steps"]:
        sources["activation_bytes"] = "model"
    elif added["held_in_profile"] or added["least_activation"] > stage["simulated_peak_bytes"]:
        sources["activation_bytes"] = "both"
    return {name: sources[name] for name in figures.known() if name in sources and name != "rank"}


def assess(prediction: Prediction, calibrated: Calibrated, report: Message) -> Prediction:
    """Add the intervals and the warnings."""
    figures, resolved = prediction.predicted, calibrated.resolved
    found = calibrated_margins(calibrated.setup, resolved, calibrated.calibration)
    margins = found.margins
    more_room = less_room = margins["kv_cache_bytes"]
    if prediction.sources.get("activation_bytes") == "model":
        unseen = UNMEASURED_PEAK_SHARE * (figures.activation_bytes or 0)
        margins["activation_bytes"] += unseen
        more_room, less_room = more_room + unseen, less_room + unseen
    if calibrated.lacks_processor and not calibrated.has_encoder_formula:
        less_room += _UNSEEN_ENCODER_BYTES
    less_room += room_for_features(resolved, figures.cuda_graph_bytes or 0)
    seen = (figures.activation_bytes or 0) + (figures.non_torch_bytes or 0)
    unseen_workspace = max(map(expert_workspace_bytes, calibrated.stages)) - seen
    notes = []
    if unseen_workspace > 0:
        less_room += unseen_workspace
        notes.append(
            "The expert kernel allocates its workspace inside, where a simulation cannot see it. "
            f"By kvscope's model it may take {format_bytes(unseen_workspace)} more from the pool."
        )
    known = figures.known()
    interval = {
        name: (max(value - round(margin), min(value, 0)), value + round(margin))
        for name, value in known.items()
        for margin in [margins.get(name, 0) if value and name not in _POOL_FIGURES else 0]
    }
    if figures.budget_bytes is not None and figures.kv_cache_blocks and figures.kv_cache_bytes:
        low = max(1 - less_room / figures.kv_cache_bytes, 0)
        high = 1 + more_room / figures.kv_cache_bytes
        for name in filter(known.__contains__, _POOL_FIGURES):
            kind = type(known[name])
            interval[name] = kind(known[name] * low), kind(known[name] * high)
    risks = []
    if prediction.outcome is Outcome.OK and interval.get("max_concurrency", (1,))[0] < 1:
        message = "At the low end of the interval, one request does not fit."
        risks.append(Risk(RiskKind.MAY_NOT_START, message))
    warnings = (
        *_warnings(calibrated, report, found.is_calibrated),
        *notes,
        *(r.message for r in risks),
    )
    return replace(
        prediction,
        interval=interval,
        is_calibrated=found.is_calibrated,
        warnings=(*prediction.warnings, *warnings),
        risks=tuple(risks),
    )


def _warnings(calibrated: Calibrated, report: Message, is_calibrated: bool) -> Iterator[str]:
    version = calibrated.resolved.version
    if ".".join(map(str, release_of(version).release[:2])) not in SIMULATED_RELEASES:
        yield (
            f"The simulation has been checked on vLLM {', '.join(SIMULATED_RELEASES)}, and not on "
            f"{version}. Its figures may be wrong."
        )
    failed = {
        step: error for each in report["stages"] for step, error in each["failed_steps"].items()
    }
    for step, error in failed.items():
        yield (
            f"The {_FORWARD_PASSES[step]} could not be simulated, so the activation comes from "
            "kvscope's model, and workspaces that a first step allocates may be missing. The "
            f"weights and the KV layout are still vLLM's. The error was "
            f"{error.splitlines()[0][:200]}"
        )
    if report.get("assumed_tensor_names"):
        yield (
            "vLLM reads the checkpoint's tensor names to learn which layers are quantized, and "
            "they are not at hand. Every linear projection was taken as quantized, so the weights "
            "may be too low. Give the Hub id, or a folder with the safetensors files."
        )
    if calibrated.lacks_processor:
        added = (
            "kvscope's model supplies its activation"
            if calibrated.has_encoder_formula
            else f"Its activation is left out, and may take {format_bytes(_UNSEEN_ENCODER_BYTES)} "
            "or more from the pool"
        )
        yield (
            "The image encoder did not run, because the processor's files are not at hand. "
            f"{added}. Give the Hub id, or a folder with those files."
        )
    if not is_calibrated:
        yield (
            f"Non-torch and graph memory have not been calibrated for vLLM {version} on "
            f"{calibrated.setup.gpu} in this layout, so the interval is wider."
        )

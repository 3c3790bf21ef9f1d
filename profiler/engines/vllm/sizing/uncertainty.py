"""How far a prediction can be trusted: 90% intervals, and warnings that say why they are wide.

The measured part of a margin comes from held-out residuals, which `calibrate` stores. The shares
below are judgement, for what no measurement covers.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from profiler.core.calibration import SAME_SETUP, Calibration, Constant, Linear, Setup
from profiler.core.figures import Figures, Outcome
from profiler.core.prediction import Risk, RiskKind
from profiler.core.units import GIB, counted, format_bytes
from profiler.engines.base.calibration import FEWEST_MODELS, MARGIN_FIGURES
from profiler.engines.base.model import FRAGMENTED_SHARE_OF_PEAK
from profiler.engines.vllm.command_line import unmodelled
from profiler.engines.vllm.releases import NEWEST_RELEASE, release_of
from profiler.engines.vllm.sizing.budget import Sizing, pool_bytes
from profiler.engines.vllm.sizing.defaults import Resolved

CALIBRATION_SCENARIO = "gpu-calibrate"

_DOUBLING_DISTANCE = 3.0
"""A margin has doubled at this distance from the nearest calibrated set-up, and then stays."""
UNMEASURED_WARMUP_BYTES = GIB // 2
UNMEASURED_PEAK_SHARE = 0.3
_UNKNOWN_FLAG_SHARE = 0.05
_LEFT_OUT_FLAG_SHARE = 0.3
_NEWER_RELEASE_SHARE = 0.05
_GENERIC_LAYOUT_SHARE = 0.25


@dataclass
class Uncertainty:
    margins: dict[str, float] = field(default_factory=dict)
    """Either way, by figure."""
    more_room: float = 0
    less_room: float = 0
    """What the pool may gain or lose beyond its margin."""
    less_activation: float = 0
    is_calibrated: bool = True
    warnings: list[str] = field(default_factory=list)
    risks: list[Risk] = field(default_factory=list)

    def add_risk(self, kind: RiskKind, message: str) -> None:
        self.risks.append(Risk(kind, message))
        self.warnings.append(message)


def uncertainty_of(sizing: Sizing, best: Sizing | None, calibration: Calibration) -> Uncertainty:
    """`best` is the same start with the lighter case of what the request leaves open."""
    start, stage = sizing.start, sizing.limiting_stage
    loaded = [each for stage in start.stages for each in stage.loaded]
    of_weights = (warning for each in loaded for warning in each.warnings)
    uncertainty = Uncertainty(warnings=[*start.model.warnings, *of_weights])
    if start.resolved.gpu is not None:
        uncertainty.warnings += start.resolved.gpu.caveats
        _add_measured_margins(uncertainty, sizing, calibration)
        _add_unmeasured_parts(uncertainty, sizing, calibration)
        if start.resolved.batch_limits_are_assumed:
            uncertainty.warnings.append(
                "On a MIG instance vLLM may choose its batch limits by the whole card's memory, "
                "which leaves a smaller pool than this. Set max_num_batched_tokens and "
                "max_num_seqs."
            )
    elif sizing.outcome is None:
        uncertainty.warnings.append(
            "On a CPU the pool depends on the host's free memory. Give kv_cache_memory_bytes."
        )
    uncertainty.margins["weights_bytes"] = sum(
        each.uncertainty * each.total_bytes for each in stage.formulas.loaded
    )
    if stage.budget_bytes is None:
        uncertainty.margins["kv_cache_bytes"] = uncertainty.more_room = uncertainty.less_room = 0
    else:
        uncertainty.margins["kv_cache_bytes"] += uncertainty.margins["weights_bytes"]
    _add_what_is_not_modelled(uncertainty, sizing)
    if best is not None:
        _add_what_is_left_open(uncertainty, sizing, best)
    _warn_if_borderline(uncertainty, sizing)
    uncertainty.warnings = list(dict.fromkeys(uncertainty.warnings))
    return uncertainty


class Margins(NamedTuple):
    margins: dict[str, float]
    is_calibrated: bool
    is_own_setup: bool
    constants: list[tuple[Constant, float] | None]
    """Those of the non-torch memory, each with its distance from this set-up."""


def calibrated_margins(
    non_torch: Linear, setup: Setup, resolved: Resolved, calibration: Calibration
) -> Margins:
    found = [calibration.nearest(name, setup) for name in non_torch.fitted]
    distance = max(each[1] if each else _DOUBLING_DISTANCE for each in found)
    is_own_setup = distance <= SAME_SETUP and 1 in (
        resolved.tensor_parallel_size,
        resolved.pipeline_parallel_size,
    )
    is_calibrated = is_own_setup and (found[0][0].models if found[0] else 0) >= FEWEST_MODELS
    growth = 1 + min(distance / _DOUBLING_DISTANCE, 1)
    margins = {}
    for figure in MARGIN_FIGURES:
        own = calibration.nearest(f"margin.{figure}", setup)
        if own and own[1] <= SAME_SETUP and is_calibrated:
            margins[figure] = own[0].value
            continue
        margin = calibration.value(f"transfer_margin.{figure}", setup)
        if setup.layout:
            margin = max(margin, calibration.value(f"parallel_transfer_margin.{figure}", setup))
        margins[figure] = growth * margin
    return Margins(margins, is_calibrated, is_own_setup, found)


def _add_measured_margins(
    uncertainty: Uncertainty, sizing: Sizing, calibration: Calibration
) -> None:
    setup, stage, resolved = sizing.start.setup, sizing.limiting_stage, sizing.start.resolved
    (non_torch,) = stage.formulas.overheads["non_torch_bytes"]
    uncertainty.margins, uncertainty.is_calibrated, is_own_setup, found = calibrated_margins(
        non_torch, setup, resolved, calibration
    )
    if "cuda_graph_estimate_bytes" in stage.charges and not uncertainty.is_calibrated:
        uncertainty.margins["kv_cache_bytes"] += uncertainty.margins["cuda_graph_estimate_bytes"]
    # A batch far larger than any measured has an error in proportion.
    scaled = calibration.value("relative_margin.activation_bytes", setup)
    for figure in ("activation_bytes", "kv_cache_bytes"):
        uncertainty.margins[figure] = max(
            uncertainty.margins[figure], scaled * stage.sizes["activation_bytes"]
        )
    if uncertainty.is_calibrated or not found[0] or resolved.is_extensible:
        return
    layout = f" with {resolved.tensor_parallel_size * resolved.pipeline_parallel_size} ranks"
    nearest = max(filter(None, found), key=lambda each: each[1])[0].setup
    state = f"has not been calibrated. The nearest set-up is {nearest.version} on {nearest.gpu}"
    if is_own_setup:
        state = f"is calibrated on {counted(found[0][0].models, 'model')} only"
    uncertainty.warnings.append(
        f"vLLM {setup.version} on {setup.gpu}{layout if setup.layout else ''} {state}, "
        "so the interval is wider."
    )


def _add_unmeasured_parts(
    uncertainty: Uncertainty, sizing: Sizing, calibration: Calibration
) -> None:
    start, stage = sizing.start, sizing.limiting_stage
    resolved, margins = start.resolved, uncertainty.margins
    peak_margin = UNMEASURED_PEAK_SHARE * stage.sizes["activation_bytes"]
    if resolved.gpu is not None:
        uncertainty.more_room += resolved.gpu.total_spread_bytes * resolved.gpu_memory_utilization
    if resolved.is_extensible:
        warmup = calibration.nearest("warmup_bytes", start.setup)
        if not (warmup and warmup[1] <= SAME_SETUP and uncertainty.is_calibrated):
            uncertainty.is_calibrated = False
            margins["activation_bytes"] += peak_margin
            margins["kv_cache_bytes"] += peak_margin
            graphs = stage.sizes.get("cuda_graph_bytes", 0)
            uncertainty.more_room += graphs / 2
            uncertainty.less_room += UNMEASURED_WARMUP_BYTES + (
                graphs and margins["cuda_graph_bytes"]
            )
            uncertainty.warnings.append(
                f"These figures are uncalibrated: vLLM {resolved.version} sizes its pool after "
                f"warm-up, and that has not been calibrated on {start.setup.gpu}. To "
                f"calibrate, run scenarios/{CALIBRATION_SCENARIO}.yaml (`kvscope init "
                f"{CALIBRATION_SCENARIO}`), then `kvscope calibrate`."
            )
    tower = start.model.vision
    if tower is not None:
        peak = stage.formulas.largest("activation_bytes", calibration, start.setup)
        if peak.label == "vision encoder" or not tower.tokens_per_item:
            margins["activation_bytes"] += 2 * peak_margin
            margins["kv_cache_bytes"] += 2 * peak_margin
            uncertainty.warnings.append(
                "The vision encoder may set the peak activation, and its formula is uncalibrated."
            )


def _add_what_is_not_modelled(uncertainty: Uncertainty, sizing: Sizing) -> None:
    start, stage = sizing.start, sizing.limiting_stage
    whole = stage.budget_bytes or 0
    request, drafter = start.request, start.resolved.drafter
    flags = unmodelled(request.settings, request.extra_args, request.env)
    left_out = [f"{flag} takes memory that is not modelled." for flag, row in flags.items() if row]
    for cause in [*left_out, *([drafter.left_out] if drafter and drafter.left_out else [])]:
        # A drafter has cache layers too, so even a fixed pool holds fewer tokens.
        uncertainty.less_room = max(
            uncertainty.less_room, _LEFT_OUT_FLAG_SHARE * (whole or stage.available_bytes)
        )
        uncertainty.add_risk(
            RiskKind.UNMODELLED_MEMORY,
            f"{cause} The figures leave it out, so expect the lower part of the interval.",
        )
    if uncertain := [flag for flag, row in flags.items() if not row]:
        _widen(uncertainty, _UNKNOWN_FLAG_SHARE * whole)
        uncertainty.warnings.append(
            f"{', '.join(uncertain)} may change memory a little, and "
            f"{'is' if len(uncertain) == 1 else 'are'} taken to change nothing."
        )
    if release_of(start.resolved.version).release[:2] > release_of(NEWEST_RELEASE).release[:2]:
        _widen(uncertainty, _NEWER_RELEASE_SHARE * (whole or stage.available_bytes))
        uncertainty.warnings.append(
            f"vLLM {start.resolved.version} is newer than this kvscope, which applies the rules "
            f"of {NEWEST_RELEASE}."
        )
    if not start.model.is_exact:
        _widen(uncertainty, _GENERIC_LAYOUT_SHARE * max(stage.available_bytes, 0))


def _widen(uncertainty: Uncertainty, size_bytes: float) -> None:
    uncertainty.margins["kv_cache_bytes"] = max(uncertainty.margins["kv_cache_bytes"], size_bytes)


def _add_what_is_left_open(uncertainty: Uncertainty, sizing: Sizing, best: Sizing) -> None:
    gain = best.limiting_stage.available_bytes - sizing.limiting_stage.available_bytes
    if gain <= 0:
        return
    uncertainty.less_activation = gain
    uncertainty.more_room += gain
    lighter = "This is a first start. A warm compile cache adds"
    if sizing.start.resolved.sampler_is_assumed:
        lighter = (
            "This is with PyTorch's sampler. FlashInfer's, which this release takes wherever it is "
            "installed (--env VLLM_USE_FLASHINFER_SAMPLER=1), adds"
        )
    if gain > GIB // 10:
        uncertainty.warnings.append(f"{lighter} {format_bytes(gain)} to the pool.")


def _warn_if_borderline(uncertainty: Uncertainty, sizing: Sizing) -> None:
    pool, start = sizing.pool, sizing.start
    if pool is None:
        return
    needed = start.layout.blocks_per_request(pool.max_model_len)
    margin = uncertainty.margins["kv_cache_bytes"]
    if sizing.outcome is Outcome.OK:
        if sizing.pool_with(-margin - uncertainty.less_room).blocks < needed:
            uncertainty.add_risk(
                RiskKind.MAY_NOT_START, "At the low end of the interval, one request does not fit."
            )
        _warn_of_a_tight_warmup(uncertainty, sizing)
    elif pool.blocks <= needed < sizing.pool_with(margin + uncertainty.more_room).blocks:
        uncertainty.warnings.append("At the high end of the interval, it would start.")


def _warn_of_a_tight_warmup(uncertainty: Uncertainty, sizing: Sizing) -> None:
    spare, sizes = sizing.spare_bytes(), sizing.limiting_stage.sizes
    if spare is None or sizing.start.resolved.is_extensible:
        return
    spare -= round(min(uncertainty.margins["cuda_graph_bytes"], sizes.get("cuda_graph_bytes", 0)))
    if spare < FRAGMENTED_SHARE_OF_PEAK * sizes["activation_bytes"]:
        uncertainty.add_risk(
            RiskKind.TIGHT_WARMUP,
            f"As little as {format_bytes(max(spare, 0))} stays free, and fragmentation can then "
            "fail the warm-up. A smaller pool is safer.",
        )


def intervals(
    sizing: Sizing, figures: Figures, uncertainty: Uncertainty
) -> dict[str, tuple[int | float, int | float]]:
    known, margins = figures.known(), uncertainty.margins
    bounds = {
        name: (max(value - round(margin), min(value, 0)), value + round(margin))
        for name, value in known.items()
        for margin in [margins.get(name, 0) if value else 0]
    }
    if "activation_bytes" in bounds:
        low, high = bounds["activation_bytes"]
        bounds["activation_bytes"] = max(low - round(uncertainty.less_activation), 0), high
    if "kv_cache_blocks" not in known:
        return bounds
    room = margins["kv_cache_bytes"]
    ends = (
        sizing.pool_with(-room - uncertainty.less_room),
        sizing.pool_with(room + uncertainty.more_room),
    )
    stage = sizing.limiting_stage.formulas
    low_bytes, high_bytes = (pool_bytes(sizing.start, stage, end.blocks) for end in ends)
    bounds |= {
        "kv_cache_bytes": (low_bytes, high_bytes),
        "kv_cache_blocks": (ends[0].blocks, ends[1].blocks),
        "kv_cache_tokens": (ends[0].logged_tokens, ends[1].logged_tokens),
        "max_concurrency": (
            min(ends[0].concurrency, known["max_concurrency"]),
            max(ends[1].concurrency, known["max_concurrency"]),
        ),
    }
    if gpu := sizing.start.resolved.gpu:
        # No published run has NVML's total, so every part that makes it up counts in full.
        peak = known["device_peak_bytes"]
        spread = round(
            known["activation_bytes"] + margins["cuda_graph_bytes"] + margins["non_torch_bytes"]
        )
        bounds["device_peak_bytes"] = peak - spread, max(min(peak + spread, gpu.total_bytes), peak)
    return bounds

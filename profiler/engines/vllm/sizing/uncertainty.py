"""How far a prediction can be trusted: 90% intervals, and warnings that say why they are wide.

The measured part of an interval is in `margins`. The sizes and shares below are judgement, for what
no measurement covers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from profiler.core.calibration import Calibration
from profiler.core.figures import Figures, Outcome
from profiler.core.prediction import Risk, RiskKind
from profiler.core.settings import canonical_name
from profiler.core.units import GIB, format_bytes
from profiler.engines.base.model import FRAGMENTED_SHARE_OF_PEAK
from profiler.engines.vllm.arguments import serve_arguments
from profiler.engines.vllm.command_line import (
    bearing_on_memory,
    flag_of,
    given_arguments,
    unmodelled,
)
from profiler.engines.vllm.releases import NEWEST_RELEASE, release_of
from profiler.engines.vllm.sizing.activation import FORWARD_PASS, VISION_ENCODER
from profiler.engines.vllm.sizing.budget import Sizing, pool_bytes
from profiler.engines.vllm.sizing.defaults import Resolved
from profiler.engines.vllm.sizing.margins import calibrated_margins
from profiler.engines.vllm.sizing.overheads import (
    HOST_USE_BYTES,
    LARGEST_MEASURED_CAPTURE,
    expert_workspace_bytes,
)

UNMEASURED_PEAK_SHARE = 0.3
_CONTEXT_PARALLEL_BYTES = GIB // 2
_RESERVE_GROWTH_SHARE = 0.6
"""An extensible pool leaves room for what torch reserves in a step, which exceeds its peak."""
_KERNEL_WORKSPACE_SHARE = 0.5
"""Some expert kernels need less for the tokens of data-parallel engines than Triton's do."""
_GRAPH_FIGURES = ("cuda_graph_bytes", "cuda_graph_estimate_bytes")
_UNCERTAIN_FLAG_BYTES = GIB // 2
_PARTLY_MODELLED = ("attention_backend", "moe_backend")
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
    usual_caveats: list[str] = field(default_factory=list)
    """Nearly every prediction has these, so they share one warning."""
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
    usual = " ".join(uncertainty.usual_caveats)
    uncertainty.warnings = list(filter(None, dict.fromkeys([*uncertainty.warnings, usual])))
    return uncertainty


def _add_measured_margins(
    uncertainty: Uncertainty, sizing: Sizing, calibration: Calibration
) -> None:
    setup, stage, resolved = sizing.start.setup, sizing.limiting_stage, sizing.start.resolved
    uncertainty.margins, uncertainty.is_calibrated, caveat = calibrated_margins(
        setup, resolved, calibration
    )
    uncertainty.usual_caveats += [caveat] if caveat else []
    # A batch far larger than any measured has an error in proportion.
    scaled = calibration.value("relative_margin.activation_bytes", setup)
    for figure in ("activation_bytes", "kv_cache_bytes"):
        uncertainty.margins[figure] = max(
            uncertainty.margins[figure], scaled * stage.sizes["activation_bytes"]
        )


def room_for_features(resolved: Resolved, graph_bytes: int) -> float:
    """What the pool may lose, by judgement, to features of which few starts have been published."""
    room: float = _CONTEXT_PARALLEL_BYTES * (resolved.features.decode_context_parallel_size > 1)
    if resolved.gpu and resolved.gpu.shares_host_memory:
        room += HOST_USE_BYTES
    return room + graph_bytes * bool(resolved.drafter and resolved.drafter.architecture)


def _add_unmeasured_parts(
    uncertainty: Uncertainty, sizing: Sizing, calibration: Calibration
) -> None:
    start, stage = sizing.start, sizing.limiting_stage
    resolved, margins, formulas = start.resolved, uncertainty.margins, stage.formulas.overheads
    if resolved.gpu is not None:
        uncertainty.more_room += resolved.gpu.total_spread_bytes * resolved.gpu_memory_utilization
    graphs = sum(stage.charges.get(name, 0) for name in _GRAPH_FIGURES)
    uncertainty.less_room += room_for_features(resolved, graphs)
    if max(resolved.cudagraph_capture_sizes, default=0) > LARGEST_MEASURED_CAPTURE:
        margins["kv_cache_bytes"] += graphs / 2
    if resolved.is_extensible:
        peaks = {each.label: each for each in formulas["activation_bytes"]}
        forward = peaks[FORWARD_PASS].evaluate(calibration, start.setup)
        growth = (1 + _RESERVE_GROWTH_SHARE) * forward - stage.sizes["activation_bytes"]
        uncertainty.less_room += max(growth, 0)
    if resolved.communicating_ranks > resolved.tensor_parallel_size:
        uncertainty.more_room += _KERNEL_WORKSPACE_SHARE * expert_workspace_bytes(formulas)
    tower = start.model.vision
    if tower is not None and resolved.features.takes_any(tower.modalities):
        peak = stage.formulas.largest("activation_bytes", calibration, start.setup)
        if peak.label == VISION_ENCODER or not tower.tokens_per_item:
            peak_margin = UNMEASURED_PEAK_SHARE * stage.sizes["activation_bytes"]
            margins["activation_bytes"] += peak_margin
            margins["kv_cache_bytes"] += peak_margin
            uncertainty.warnings.append(
                "The vision encoder may set the peak activation, and few starts have checked its "
                "formula."
            )


def _add_what_is_not_modelled(uncertainty: Uncertainty, sizing: Sizing) -> None:
    start, stage = sizing.start, sizing.limiting_stage
    whole = stage.budget_bytes or 0
    request, drafter = start.request, start.resolved.drafter
    flags = unmodelled(request.settings, request.extra_args, request.env)
    left_out = [f"{flag} takes memory that is not modelled." for flag, row in flags.items() if row]
    uncertain = [flag for flag, row in flags.items() if not row]
    features = start.resolved.features
    if drafter and (speculation := features.speculative_config):
        left_out += [drafter.left_out] if drafter.left_out else []
        ranks = speculation.draft_decode_context_parallel_size
        if ranks not in (None, features.decode_context_parallel_size):
            left_out.append("A drafter's own decode context parallelism is not modelled.")
        uncertain += [f"speculative_config.{key[:60]}" for key in speculation.uncertain_keys]
    for cause in left_out:
        # A drafter has cache layers too, so even a fixed pool holds fewer tokens.
        uncertainty.less_room = max(
            uncertainty.less_room, _LEFT_OUT_FLAG_SHARE * (whole or stage.available_bytes)
        )
        uncertainty.add_risk(
            RiskKind.UNMODELLED_MEMORY,
            f"{cause} The figures leave it out, so expect the lower part of the interval.",
        )
    uncertainty.margins["kv_cache_bytes"] += _UNCERTAIN_FLAG_BYTES * bool(whole and uncertain)
    uncertainty.warnings += _warnings_of_uncertain(uncertain)
    if removed := _removed_flags(request.extra_args, start.resolved.version):
        uncertainty.add_risk(
            RiskKind.MAY_NOT_START,
            f"vLLM {start.resolved.version} no longer takes {', '.join(removed)}. Change the "
            "command, or give the release that it is for.",
        )
    if release_of(start.resolved.version).release[:2] > release_of(NEWEST_RELEASE).release[:2]:
        _widen(uncertainty, _NEWER_RELEASE_SHARE * (whole or stage.available_bytes))
        uncertainty.warnings.append(
            f"vLLM {start.resolved.version} is newer than this kvscope, which applies the rules "
            f"of {NEWEST_RELEASE}."
        )
    if not start.model.is_exact:
        _widen(uncertainty, _GENERIC_LAYOUT_SHARE * max(stage.available_bytes, 0))


def _warnings_of_uncertain(flags: list[str]) -> Iterator[str]:
    kernels = [flag for flag in flags if canonical_name(flag) in _PARTLY_MODELLED]
    if others := [flag for flag in flags if flag not in kernels]:
        yield (
            f"{', '.join(others)} may change memory, and "
            f"{'is' if len(others) == 1 else 'are'} taken to change nothing."
        )
    if kernels:
        yield f"What {' and '.join(kernels)} may change in memory is modelled only in part."


def _removed_flags(args: Sequence[str], version: str) -> list[str]:
    """Of those that bear on memory. The table is complete only for its own release."""
    names = dict.fromkeys(path[0] for path, _ in given_arguments(bearing_on_memory(args)))
    if not names or release_of(version) < release_of((table := serve_arguments()).release):
        return []
    known = (name for name in names if name in table.types)
    return [flag_of(name) for name in known if table.types[name].release != table.release]


def _widen(uncertainty: Uncertainty, size_bytes: float) -> None:
    uncertainty.margins["kv_cache_bytes"] = max(uncertainty.margins["kv_cache_bytes"], size_bytes)


def _add_what_is_left_open(uncertainty: Uncertainty, sizing: Sizing, best: Sizing) -> None:
    gain = best.limiting_stage.available_bytes - sizing.limiting_stage.available_bytes
    if gain <= 0:
        return
    uncertainty.less_activation = gain
    uncertainty.more_room += gain
    lighter = "A warm compile cache frees"
    if sizing.start.resolved.sampler_is_assumed:
        lighter = (
            "This is with PyTorch's sampler. FlashInfer's, which this release takes wherever it is "
            "installed (--env VLLM_USE_FLASHINFER_SAMPLER=1), frees"
        )
    if gain > GIB // 10:
        uncertainty.usual_caveats.append(f"{lighter} {format_bytes(gain)}.")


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
        # Torch caches a step's activations only once such a step has run, so they count in full.
        peak = known["device_peak_bytes"]
        spread = round(
            known["activation_bytes"] + margins["cuda_graph_bytes"] + margins["non_torch_bytes"]
        )
        bounds["device_peak_bytes"] = peak - spread, max(min(peak + spread, gpu.total_bytes), peak)
    return bounds

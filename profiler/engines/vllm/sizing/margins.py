"""The measured part of an interval: the held-out errors that `calibrate` stores."""

from typing import NamedTuple

from profiler.core.calibration import SAME_SETUP, Calibration, Setup
from profiler.core.units import counted
from profiler.engines.base.calibration import FEWEST_MODELS, MARGIN_FIGURES
from profiler.engines.vllm.sizing.defaults import Resolved

_DOUBLING_DISTANCE = 6.0
"""A margin has doubled at this distance from the nearest calibrated set-up, and then stays."""
_PARALLEL = "parallel_transfer_margin"


class Margins(NamedTuple):
    margins: dict[str, float]
    """Either way, by figure."""
    is_calibrated: bool
    caveat: str | None
    """Why the set-up does not count as calibrated."""


def transfer_margins(figure: str, resolved: Resolved, setup: Setup) -> list[str]:
    """The constants that bound the figure's error on a new set-up, the most specific last."""
    kinds = ["transfer_margin"]
    if figure == "kv_cache_bytes" and resolved.is_extensible:
        kinds.append("extensible_transfer_margin")
    elif figure == "kv_cache_bytes" and resolved.subtracts_graph_estimate:
        kinds.append("estimate_transfer_margin")
    if setup.layout and setup.is_switched:
        kinds.append(_PARALLEL)
    return [f"{kind}.{figure}" for kind in kinds]


def calibrated_margins(setup: Setup, resolved: Resolved, calibration: Calibration) -> Margins:
    names = ["non_torch_bytes", *["communication_bytes"] * bool(setup.layout)]
    found = [calibration.nearest(name, setup) for name in names]
    distance = max(each[1] if each else _DOUBLING_DISTANCE for each in found)
    has_one_layout = 1 in (resolved.communicating_ranks, resolved.pipeline_parallel_size)
    is_own_setup = distance <= SAME_SETUP and has_one_layout
    models = found[0][0].models if found[0] else 0
    is_calibrated = is_own_setup and models >= FEWEST_MODELS
    # NCCL's share has its own margin where it is large, so only the first constant counts here.
    growth = 1 + min(found[0][1] / _DOUBLING_DISTANCE, 1) if found[0] else 2
    margins = {}
    for figure in MARGIN_FIGURES:
        own = calibration.nearest(f"margin.{figure}", setup)
        if own and own[1] <= SAME_SETUP and is_calibrated:
            margins[figure] = own[0].value
            continue
        margins[figure] = max(
            # Those for parallel starts already span releases that are far apart.
            calibration.value(name, setup) * (1 if name.startswith(_PARALLEL) else growth)
            for name in transfer_margins(figure, resolved, setup)
        )
    if is_calibrated:
        return Margins(margins, True, None)
    if is_own_setup:
        return Margins(margins, False, f"This set-up is calibrated on {counted(models, 'model')}.")
    nearest = [each[0] for each in found if each]
    differs = {
        "release": any(not each.covers(setup.version) for each in nearest),
        "GPU": any(each.setup.gpu != setup.gpu for each in nearest),
    }
    what = " and ".join(name for name in differs if differs[name]) or "layout"
    return Margins(margins, False, f"Not calibrated for this {what}.")

"""What a plan is asked, and its answer for one machine."""

from typing import Any, NamedTuple

from profiler.analysis.plan.roofline import Bounds
from profiler.architecture import Architecture
from profiler.core.constants import Calibration
from profiler.core.prediction import Prediction, RiskKind
from profiler.core.request import Request
from profiler.core.settings import Settings
from profiler.engines.base.planning import Demand, Planner
from profiler.hardware.offers import Offer


class Question(NamedTuple):
    request: Request
    """The model, the engine and the settings that the user has fixed. It names no GPU."""
    planner: Planner
    model: Architecture
    context: int
    concurrency: int
    calibration: Calibration
    allows_fp8_kv: bool = False
    allows_quantized: bool = False
    min_tokens_per_s: float | None = None

    @property
    def demand(self) -> Demand:
        return Demand(self.request, self.model, self.context, self.concurrency)

    @property
    def leaves_utilization_open(self) -> bool:
        fixed = self.request.settings
        is_sized = fixed.gpu_memory_utilization or fixed.kv_cache_memory_bytes
        return self.planner.utilization is not None and not is_sized

    def with_settings(self, **changes: object) -> "Question":
        settings = self.request.settings.replace(**changes)
        return self._replace(request=self.request.replace(settings=settings))


class Trial(NamedTuple):
    """One set of settings on one machine."""

    offer: Offer
    settings: Settings
    objection: str | None
    """None if it fits."""
    prediction: Prediction | None = None
    requests: float = 0
    """Of full length, at the cautious end of the interval."""
    longest_context: int = 0
    """For the concurrency asked, likewise."""
    expected_context: int = 0
    """The same by the prediction itself."""
    headroom_bytes: int = 0
    """What the cautious pool has beyond the need, on one GPU."""
    bounds: Bounds = Bounds()
    has_room: bool = False
    """Whether it fits as far as memory goes."""
    fits_with: str | None = None
    """A flag that would make it fit."""
    risk: RiskKind | None = None
    """The one that rules it out, if one does."""

    @property
    def fits(self) -> bool:
        return self.objection is None

    def to_dict(self) -> dict[str, Any]:
        offer, prediction = self.offer, self.prediction
        assert prediction is not None
        return {
            "instance": offer.instance,
            "gpu": offer.gpu.name,
            "gpu_count": offer.gpu_count,
            "usd_per_hour": offer.usd_per_hour,
            "price_date": offer.price_date,
            "engine": prediction.engine,
            "engine_version": prediction.engine_version,
            "settings": self.settings.given(),
            "full_length_requests": int(self.requests),
            "headroom_bytes": self.headroom_bytes,
            "longest_context": self.longest_context,
            "bounds": self.bounds._asdict(),
            "predicted": vars(prediction.predicted),
            "interval": prediction.interval,
            "is_calibrated": prediction.is_calibrated,
            "warnings": prediction.warnings,
        }


class RulePick(NamedTuple):
    rule: str
    size_bytes: int
    trial: Trial | None
    """None if no machine on offer is that large."""

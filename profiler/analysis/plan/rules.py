"""What the two rules of thumb would have picked."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from profiler.analysis.plan.request import PlanRequest
from profiler.analysis.plan.search import Candidate
from profiler.core.errors import InputError
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.estimate.prediction import estimate_of
from profiler.estimate.rules import kv_rule, parameter_rule
from profiler.hardware import find_gpu
from profiler.hardware.offers import Offer

_USUAL_CARD = "A100 SXM 80GB"
"""The rules date from when this was the card, and are still read in units of it."""
_MOST_USUAL_CARDS = 8


class RulePick(NamedTuple):
    rule: str
    size_bytes: int
    candidate: Candidate | None
    """None if no machine on offer is that large."""


def rule_picks(
    plan_request: PlanRequest,
    offers: Sequence[Offer],
    fit: Callable[[Offer], Candidate],
    kv_bytes_per_token: float | None,
) -> Iterator[RulePick]:
    """`offers` are cheapest first. `kv_bytes_per_token` is a quoted figure, in place of ours."""
    settings = plan_request.request.settings.replace(
        max_model_len=plan_request.context, tensor_parallel_size=None, pipeline_parallel_size=None
    )
    request = plan_request.request.replace(
        gpu=_USUAL_CARD,
        engine=DEFAULT_ENGINE,
        engine_version=None,
        settings=settings,
        extra_args=(),
    )
    try:
        need = estimate_of(request, calibration=plan_request.calibration).need
    except InputError:
        return
    if need is None:
        return
    tokens = plan_request.length * plan_request.concurrency
    kv_bytes = (kv_bytes_per_token or need.kv_bytes_per_token) * tokens
    sizes = {
        "parameters × 1.2": parameter_rule(need.parameters, need.bits),
        "(weights + KV) × 1.05": kv_rule(need.parameters, need.bits, kv_bytes),
    }
    for rule, size in sizes.items():
        large = (
            [each for each in group if each.marketed_bytes >= size]
            for group in _interpretations(offers)
        )
        picks = dict.fromkeys(group[0] for group in large if group)
        yield from [RulePick(rule, size, fit(each)) for each in picks] or [
            RulePick(rule, size, None)
        ]


def _interpretations(offers: Sequence[Offer]) -> list[Sequence[Offer]]:
    """The cheapest of all. For renters, also the cheapest with A100s, and the fewest A100s."""
    rented_a100s = [each for each in offers if each.instance and each.gpu.name.startswith("A100")]
    counts = (2**power for power in range(_MOST_USUAL_CARDS.bit_length()))
    cards = [Offer(find_gpu(_USUAL_CARD), count) for count in counts] if rented_a100s else []
    return [offers, rented_a100s, cards]

"""The changes that are worth trying after each way in which TGI fails, as its own flags."""

from collections.abc import Iterator, Mapping
from typing import Any

from profiler.core.figures import Outcome
from profiler.core.request import Request
from profiler.engines.base import fixes
from profiler.engines.base.fixes import LATE_FAILURES, Adjustment, Facts, Fixes
from profiler.engines.tgi.flags import FLAGS, VALUES


class TgiFixes(Fixes):
    quantizations = ("eetq", "bitsandbytes")

    def after_load_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _higher_fraction(facts)
        yield from self.lighter_weights(facts)

    def after_profile_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _higher_fraction(facts)
        yield from _smaller_prefill(facts)
        yield fixes.shorter_context(facts)
        yield from self.lighter_weights(facts)

    def after_pool_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _higher_fraction(facts)
        yield fixes.shorter_context(facts)
        yield from _smaller_prefill(facts)
        if facts.is_at_least("2.4"):
            yield from fixes.fp8_cache(facts)
        yield from self.lighter_weights(facts)

    def after_late_failure(self, facts: Facts) -> Iterator[Adjustment]:
        """A lower fraction is no fix: it lowers the cap on torch along with the pool."""
        if not facts.on_cpu:
            yield fixes.fewer_sequences(facts)
        yield from _smaller_prefill(facts)
        yield from fixes.no_graphs(facts)

    def other_advice(self, facts: Facts) -> Iterator[str]:
        if not facts.on_cpu and facts.outcome in LATE_FAILURES and facts.is_at_least("2.3"):
            yield "Lower TGI_WIGGLE_ROOM, the share of memory that the pool may fill."

    def prefill_follows_context(self, facts: Facts) -> bool:
        return True

    def apply(self, request: Request, changes: Mapping[str, Any]) -> Request:
        request = super().apply(request, changes)
        if length := changes.get("max_model_len"):  # of several such flags, the last one counts
            longest_prompt = "--max-input-tokens", str(length - 1)
            return request.replace(extra_args=(*request.extra_args, *longest_prompt))
        return request

    def option(self, setting: str) -> str:
        return "--cuda-graphs" if setting == "cudagraph_mode" else FLAGS.get(setting, setting)

    def new_value(self, setting: str, value: Any) -> str:
        if setting == "max_model_len":
            return f"{value} (with --max-input-tokens {value - 1})"
        if setting == "cudagraph_mode":
            return "0"
        return VALUES.get(setting, {}).get(value) or super().new_value(setting, value)


def _higher_fraction(facts: Facts) -> Iterator[Adjustment]:
    """The fraction also caps what TGI may allocate, and is 1 unless it is set."""
    if "gpu_memory_utilization" in facts.settings:
        yield from fixes.higher_utilization(facts, 100)


def _smaller_prefill(facts: Facts) -> Iterator[Adjustment]:
    if not facts.on_cpu and facts.outcome is not Outcome.OOM_GRAPH_CAPTURE:
        yield fixes.fewer_batched_tokens(facts)

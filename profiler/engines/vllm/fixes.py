"""The changes that are worth trying after each way in which vLLM fails."""

from collections.abc import Iterator, Mapping

from profiler.core.figures import Outcome
from profiler.core.units import GIB
from profiler.engines.base import fixes
from profiler.engines.base.fixes import POOL_FAILURES, Adjustment, Facts, Fixes

_HIGHEST_PERCENT = 95
"""The CUDA context and the graphs need the rest."""


class VllmFixes(Fixes):
    quantizations = ("fp8", "bitsandbytes")
    # Some releases quantize only once all the weights are on the GPU.
    checkpoints: Mapping[str, str] = {
        "fp8": "an 8-bit checkpoint",
        "bitsandbytes": "a 4-bit checkpoint",
    }

    def chunks_prefill_by_default(self, facts: Facts) -> bool:
        return facts.is_at_least("0.8")

    def after_profile_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from self._smaller_steps(facts)
        if not facts.settings.get("enable_chunked_prefill"):
            yield fixes.shorter_context(facts)
        if facts.is_at_least("0.8") and not facts.is_eager:  # compiling has a peak of its own
            yield Adjustment("enforce_eager", "Set", [True])
        yield from self.lighter_weights(facts)

    def after_pool_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _larger_pool(facts)
        yield fixes.shorter_context(facts)
        yield from self._smaller_steps(facts)
        yield from fixes.fp8_cache(facts)
        if facts.is_at_least("0.20"):  # from then on, the graphs come out of the budget
            yield from fixes.no_graphs(facts)
        yield from self.lighter_weights(facts)

    def after_late_failure(self, facts: Facts) -> Iterator[Adjustment]:
        yield from _smaller_pool(facts)
        yield from self._smaller_steps(facts)
        if facts.is_at_least("0.10.1"):
            yield from fixes.no_graphs(facts)
        elif facts.has_graphs:
            yield Adjustment("enforce_eager", "Set", [True])

    def other_advice(self, facts: Facts) -> Iterator[str]:
        has_pool_setting = facts.is_at_least("0.34") or "kv_cache_memory_bytes" in facts.settings
        if facts.on_cpu and facts.outcome in POOL_FAILURES and not has_pool_setting:
            yield "Set VLLM_CPU_KVCACHE_SPACE to the pool's size in GiB."

    def _smaller_steps(self, facts: Facts) -> Iterator[Adjustment]:
        if not facts.on_cpu:
            yield fixes.fewer_sequences(facts)
            if facts.outcome is not Outcome.OOM_GRAPH_CAPTURE and self.chunks_prefill(facts):
                yield fixes.fewer_batched_tokens(facts)


def _larger_pool(facts: Facts) -> Iterator[Adjustment]:
    settings = facts.settings
    size = settings.get("kv_cache_memory_bytes", 0)
    if blocks := settings.get("num_gpu_blocks_override"):
        yield Adjustment("num_gpu_blocks_override", "Raise", [blocks * 2**n for n in range(1, 16)])
    elif size or (facts.on_cpu and facts.is_at_least("0.34")):
        sizes = (step * 2**power for power in range(23, 38) for step in (2, 3))
        larger = [each for each in sizes if each > size]
        yield Adjustment("kv_cache_memory_bytes", "Raise" if size else "Set", larger)
    elif "gpu_memory_utilization" in settings or not facts.is_at_least("0.34"):  # its default is 1
        yield from fixes.higher_utilization(facts, _HIGHEST_PERCENT)


def _smaller_pool(facts: Facts) -> Iterator[Adjustment]:
    if size := facts.settings.get("kv_cache_memory_bytes"):
        step = GIB // 2
        smaller = range((size - 1) // step * step, 0, -step)[:400]
        yield Adjustment("kv_cache_memory_bytes", "Lower", smaller)
    else:
        yield from fixes.lower_utilization(facts)

"""The changes that are worth trying after Transformers runs out of memory."""

from collections.abc import Iterator

from profiler.core.figures import Outcome
from profiler.engines.base import fixes
from profiler.engines.base.fixes import Adjustment, Facts, Fixes


class TransformersFixes(Fixes):
    quantizations = ("bitsandbytes-8bit", "bitsandbytes")
    has_tensor_parallelism = False

    def after_profile_failure(self, facts: Facts) -> Iterator[Adjustment]:
        if facts.outcome is Outcome.OOM_GRAPH_CAPTURE:
            yield from fixes.no_graphs(facts)
        yield fixes.fewer_sequences(facts, least=1)
        yield fixes.shorter_context(facts)
        yield from self.lighter_weights(facts)

    # It has no pool, so the same changes help whenever the weights have loaded.
    after_pool_failure = after_late_failure = after_profile_failure

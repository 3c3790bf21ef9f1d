"""How many blocks the requests of a workload hold at their peak."""

from collections import Counter

from profiler.core.workload import Workload
from profiler.engines.vllm.sizing.formulas import Start


def blocks_needed(start: Start, workload: Workload) -> int | None:
    """In a pool with no limit, with the longest requests that fit a batch all decoding in step.

    None where sharing is not modelled: a window or a state keeps only a part of a prefix.
    None too for data-parallel engines, whose shares of the requests depend on timing.
    """
    layout, resolved = start.layout, start.resolved
    if resolved.features.data_parallel_size > 1:
        return None
    prefix = workload.shared_prefix_tokens if resolved.enable_prefix_caching else 0
    if prefix and any(group.kind.rule != "full" for group in layout.groups):
        return None
    # A full block enters the prefix cache when it is scheduled, so even one step's requests share.
    shared = sum(prefix // group.block_size for group in layout.groups)
    batch = Counter(sorted(workload.lengths, key=sum, reverse=True)[: resolved.max_num_seqs])

    def held_at(token: int) -> int:
        """The latest token is returned without being cached."""
        return shared + sum(
            count * (layout.blocks_while_decoding(prompt + token - 1) - shared)
            for (prompt, output), count in batch.items()
            if output >= token
        )

    return max(map(held_at, {output for _, output in batch}))

"""What a scenario says of a cluster's nodes, and the check that each start fits on one."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from profiler.core.errors import InputError
from profiler.core.units import counted
from profiler.hardware import find_gpu
from profiler.runner.plan import gpus_needed
from profiler.scenario import Scenario

USUAL_GPUS_PER_NODE = 8


class Node(NamedTuple):
    """The kind of node that the jobs ask for. None is unknown."""

    gpu: str | None = None
    """A name that `--gpu` takes."""
    gpu_count: int | None = None
    count_source: str = ""
    """The option or scenario key that gave the count."""


def gpu_among(names: Iterable[str]) -> str | None:
    """The catalogue's GPU, if a cluster's own labels name exactly one."""
    found = set()
    for name in names:
        with suppress(InputError):
            if (gpu := find_gpu(name)).marketed_gb:  # a bare size may be the host's memory
                found.add(gpu.name)
    return found.pop() if len(found) == 1 else None


def check_starts_fit(
    scenario: Scenario, node: Node, size_key: str, largest_node: Callable[[], int | None]
) -> None:
    """Raise InputError for a start that no node can hold, which Kubernetes would queue forever.

    The scheduler is asked only about a start that is wider than the usual node. A smaller answer
    would prove little, since a cluster may add nodes on demand.
    """
    widest = max(scenario.runs, key=lambda spec: spec.settings.device_count)
    needed = widest.settings.device_count
    if needed <= (node.gpu_count or USUAL_GPUS_PER_NODE):
        return
    if node.gpu_count:
        size, correction = f"a node has {node.gpu_count} ({node.count_source})", ""
    else:
        largest = largest_node()
        if largest and needed <= largest:
            return
        size = (
            f"the cluster's largest node has {counted(largest, 'GPU')}"
            if largest
            else f"a node is assumed to have {USUAL_GPUS_PER_NODE}"
        )
        correction = f", or set {size_key} if there are larger nodes"
    raise InputError(
        f"A start needs {gpus_needed(widest)}, and {size}. kvscope measures a start on one node. "
        f"Lower these settings{correction}."
    )

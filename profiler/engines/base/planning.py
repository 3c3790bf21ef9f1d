"""What `plan` asks of an engine: the settings to try, the GPUs it runs on, and its deployments."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from profiler.architecture import Architecture
from profiler.core.errors import InputError, sentence
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.core.value_types import Count, parse_as
from profiler.hardware.offers import Offer

FIRST_WITH_BF16 = 8.0
FIRST_WITH_FP8 = 8.9


class Demand(NamedTuple):
    """What one server has to hold."""

    request: Request
    """The model, the release and the settings that the user has fixed. It names no GPU."""
    model: Architecture
    context: int
    concurrency: int
    """For each data-parallel engine."""

    @property
    def version(self) -> str:
        assert self.request.engine_version is not None
        return self.request.engine_version

    @property
    def dtype(self) -> str:
        """The engines narrow a float32 checkpoint to whichever 16-bit type the GPU has."""
        asked = self.request.settings.dtype
        if asked not in (None, "auto"):
            return str(asked)
        return "auto" if self.model.dtype == "float32" else self.model.dtype


class Target(NamedTuple):
    """A deployment that `plan --emit` writes."""

    write: Callable[[Demand, Offer, Prediction], str]
    """The demand's request has the planned settings."""
    select_offers: Callable[[Sequence[Offer]], Sequence[Offer]] = list
    """The machines that it can be deployed on."""


class Planner:
    default_version: str
    has_pipeline_stages = False
    targets: Mapping[str, Target] = {}
    """By the name that `--emit` takes."""

    def utilization(self, version: str) -> float | None:
        """The gpu_memory_utilization to plan with; None if the engine keeps a margin of its own."""
        return None

    def other_layouts(self, demand: Demand, gpu_count: int) -> list[dict[str, Any]]:
        """Those to try after tensor parallelism over all GPUs, and before pipeline stages."""
        return []

    def check(self, demand: Demand) -> None:
        """Raise InputError if the user's own flags rule the demand out on any machine."""
        fixed, wanted = demand.request.settings, demand.concurrency
        check_limit("--max-num-seqs", fixed.max_num_seqs, wanted)
        check_limit("--max-num-batched-tokens", fixed.max_num_batched_tokens, wanted)

    def why_unsupported(self, demand: Demand, capability: float) -> str | None:
        """What rules out a GPU of this compute capability, whatever its memory."""
        if demand.dtype == "bfloat16" and capability < FIRST_WITH_BF16:
            return f"It has no BF16 (compute capability {capability}); {self.fp16_advice(demand)}."
        return None

    def fp16_advice(self, demand: Demand) -> str:
        return "--dtype float16 tries FP16"

    def quantization(self, demand: Demand, offer: Offer) -> str | None:
        """The 8-bit method that it can apply to the checkpoint on this machine, if any."""
        return None

    def batch_limits(self, demand: Demand, only_smallest: bool) -> list[dict[str, Any]]:
        """The settings to try in turn, the preferred ones first."""
        return [{}]

    def offloaded_bytes(self, demand: Demand) -> float:
        """The most weights that each GPU leaves in the host's memory."""
        return 0

    def has_speed_bounds(self, demand: Demand) -> bool:
        """They hold for one token a step, with every weight read from the engine's own GPUs."""
        return True

    def image(self, version: str) -> str | None:
        """The container image for a scenario, if kvscope cannot install the engine itself."""
        return None


def count_of(flag: str, value: object) -> int:
    try:
        count: int = parse_as(Count, value)
    except ValueError as error:
        raise InputError(sentence(f"{flag}: {error}")) from error
    return count


def check_limit(flag: str, limit: object, needed: int) -> None:
    """With a lower limit, the engine would queue the requests that the pool has room for."""
    if limit is not None and count_of(flag, limit) < needed:
        raise InputError(
            f"{flag} is too low for --concurrency. Raise it to {needed:,}, or leave it out."
        )


def local_folder(model: str) -> Path | None:
    """None for a Hub id. Raises InputError for a config file, which no server can load."""
    path = Path(model).expanduser()
    if path.is_file() and path.name != "config.json":
        raise InputError(f"{model} is only a config. To deploy, give the model's Hub id or folder.")
    return (path.parent if path.is_file() else path).resolve() if path.exists() else None

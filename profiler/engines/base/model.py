"""An engine's memory model: it predicts a start, and says how a measured one is accounted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from profiler.architecture.model import Architecture, ContextLimits
from profiler.core.calibration import Calibration
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.hardware import Gpu

if TYPE_CHECKING:
    from profiler.core.record import Record

FRAGMENTED_SHARE_OF_PEAK = 0.75
"""In published failures, torch held 0.6 of the peak activation as reserved but unusable."""


class Need(NamedTuple):
    """What serving one request of full length takes, on all ranks together."""

    parameters: int
    bits: int
    context: int
    kv_bytes_per_token: int
    """Of the whole model, as the users of a rule of thumb would look it up."""
    device_bytes: int
    """By our model."""

    @property
    def linear_kv_bytes(self) -> int:
        return self.kv_bytes_per_token * self.context


class Headroom(NamedTuple):
    """How near a start comes to each way of failing, in bytes on the fullest device."""

    loaded: int
    """Free once the weights are in; negative if they do not fit."""
    activation: int
    spare: int
    """Free at the peak, with the pool and the graphs in place."""
    pool: int = 0
    request: int = 0
    """What one request of full length takes of the pool."""


class BlockUse(NamedTuple):
    """How requests use the blocks of the KV pool."""

    blocks_per_request: Callable[[int], int]
    """For a request of that many tokens."""
    longest_request: Callable[[int], int]
    """The most tokens that one request can have in that many blocks."""
    reserved: int = 0
    """Blocks that no request gets."""


class Explanation(NamedTuple):
    """One table of `estimate --explain`."""

    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ("term", "formula", "result")


class Estimate(NamedTuple):
    """A prediction, with the details that a plan, a diagnosis and `--explain` need.

    There are no details where the engine refuses the settings.
    """

    prediction: Prediction
    need: Need | None = None
    headroom: Headroom | None = None
    blocks: BlockUse | None = None
    explain: Callable[[], Sequence[Explanation]] = tuple


class Accounting(NamedTuple):
    """How the engine that made a record sizes its pool, and how it reports its figures."""

    reserves_pool: bool = True
    """Otherwise the cache grows with the batch."""
    default_utilization: float | None = None
    subtracts_graphs: bool = False
    """The pool is sized after graph capture, so the graphs come out of the budget."""
    subtracts_graph_estimate: bool = False
    always_states_graph_bytes: bool = False
    """A start without that figure has then captured no graphs."""
    caches_warm_up_without_graphs: bool = False
    """With graphs off, nothing empties torch's cache of the warm-up's activations."""
    states_only_tokens: bool = False
    """It does not give the pool's bytes, and one request may take all of its tokens."""
    states_only_blocks: bool = False
    """It may give no token count, and every layer has the same blocks."""
    leaves_padding_out_of_tokens: bool = False
    """The token count does not include the unused end of each request's last block."""
    token_count_caveat: str | None = None
    """The end of a sentence that says when the token count is not the capacity."""


class MemoryModel(ABC):
    """All of it is pure."""

    def prepare(self, request: Request) -> Request:
        """Move the settings that are among the flags and variables into `settings`.

        Raises InputError for an argument or a release that the model must not answer with.
        """
        return request

    @abstractmethod
    def predict(
        self, request: Request, model: Architecture, gpu: Gpu | None, calibration: Calibration
    ) -> Estimate:
        """Predict a prepared request. `gpu` is None on a CPU.

        Settings that the engine would refuse are a prediction, `invalid_settings`. What is not
        modelled raises InputError.
        """

    def context_limits(self, request: Request, model: Architecture) -> ContextLimits:
        return model.context_limits()

    def longest_context(
        self, request: Request, model: Architecture, gpu: Gpu | None, blocks: int
    ) -> int | None:
        """The largest max_model_len that a pool of `blocks` starts with.

        None where that is the pool's token count.
        """
        return None

    def has_measured_intervals(self, version: str) -> bool:
        """Whether the intervals are sound enough to skip a start that fails in the best case."""
        return False

    def accounting(self, record: "Record") -> Accounting:
        return Accounting()

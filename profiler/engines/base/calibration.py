"""What `calibrate` asks of an engine whose memory model has fitted constants."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from profiler.architecture import Architecture
from profiler.core.calibration import Calibration, ConstantSpec, Linear, Setup
from profiler.core.figures import Outcome, RankFigures
from profiler.core.request import Request
from profiler.engines.base.model import Need
from profiler.hardware import Gpu

MARGIN_FIGURES = (
    "kv_cache_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "cuda_graph_estimate_bytes",
)
"""`calibrate` stores a held-out error for each of these."""
FEWEST_MODELS = 3
"""With fewer, a set-up has no held-out error of its own."""
OTHER_PROCESSES = "other_processes"
"""Among what a start does not show: whether it had the GPU to itself."""


class Equation(NamedTuple):
    """A formula, and the bytes that a start showed it to come to."""

    formula: Linear
    size_bytes: float


class Scored(NamedTuple):
    """An observation against the prediction of one calibration."""

    figures: Mapping[str, tuple[float, float]]
    """Observed and predicted, for each figure that was observed."""
    need: Need


@dataclass(frozen=True, eq=False)
class Observation(ABC):
    """A measured start, beside the engine's formulas for it."""

    constants: ClassVar[Mapping[str, ConstantSpec]]
    """Where the data cannot tell two apart, the earlier one is fitted."""
    passes: ClassVar[Mapping[str, int]]
    """The figures in the order in which they are fitted, and how many times each is."""

    model: Architecture
    setup: Setup
    outcome: Outcome

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """What counts as one model: a fine-tune or a quantized copy tells us nothing new."""
        model = self.model
        return model.text_model_type, model.hidden_size, len(model.layers), model.vocab_size

    def fitted_figures(self, current: Calibration) -> set[str]:
        return {figure for figure in self.passes if self.equation(figure, current)}

    @property
    @abstractmethod
    def constants_used(self) -> set[str]: ...

    @abstractmethod
    def equation(self, figure: str, current: Calibration) -> Equation | None:
        """None if this start says nothing about the figure's constants."""

    def rests_on_a_guess(self, calibration: Calibration) -> bool:
        """If so, its error comes from what the request leaves open, which has its own margin."""
        return False

    def transfer_margin(self, figure: str) -> str:
        """The constant for the error of such a start when its set-up has not been calibrated."""
        return f"transfer_margin.{figure}"

    @abstractmethod
    def score(self, calibration: Calibration) -> Scored: ...


class Calibrator(ABC):
    @abstractmethod
    def why_unusable(self, request: Request) -> str | None:
        """Why a start with these arguments cannot be fitted, as the end of a sentence."""

    @abstractmethod
    def observe(
        self,
        request: Request,
        model: Architecture,
        gpu: Gpu | None,
        outcome: Outcome,
        figures: RankFigures,
        knows_its_rank: bool,
        shipped: Calibration,
        unshown: Collection[str] = (),
    ) -> Observation:
        """`figures` are the limiting rank's. Raises InputError if they cannot be used.

        Whatever depends on a setting in `unshown` is neither fitted nor scored.
        """

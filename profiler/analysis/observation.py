"""A measured start beside the arithmetic of its request."""

from dataclasses import dataclass
from functools import cached_property

from profiler.core.figures import Outcome, RankFigures
from profiler.engines.vllm.sizing.problem import Problem, StageProblem


@dataclass(frozen=True, eq=False)
class Observation:
    id: str
    problem: Problem
    outcome: Outcome
    figures: RankFigures
    """Of the rank that limits capacity."""
    knows_its_rank: bool

    @cached_property
    def shape(self) -> tuple[object, ...]:
        """What counts as one model: a fine-tune or a quantized copy tells us nothing new."""
        model = self.problem.model
        return model.text_model_type, model.hidden_size, len(model.layers), model.vocab_size

    @property
    def stage(self) -> StageProblem | None:
        """The stage that the figures are of, if that is known."""
        stages = self.problem.stages
        if len(stages) > 1 and not self.knows_its_rank:
            return None
        return stages[self.figures.rank // self.problem.resolved.tensor_parallel_size]

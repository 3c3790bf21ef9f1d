"""Whether a figure became better or worse by more than its threshold and its noise."""

from enum import StrEnum
from typing import NamedTuple

from profiler.core.spec import LIMIT
from profiler.core.thresholds import HIGHER_IS_BETTER, Threshold


class Status(StrEnum):
    """In the order in which one outweighs another."""

    REGRESSED = "regressed"
    REMOVED = "removed"
    IMPROVED = "improved"
    ADDED = "added"
    UNCHANGED = "unchanged"


class FigureChange(NamedTuple):
    """One figure, against its threshold."""

    figure: str
    base: float | None
    new: float | None
    noise: float
    threshold: Threshold

    @property
    def change(self) -> float | None:
        return None if self.base is None or self.new is None else self.new - self.base

    @property
    def share(self) -> float:
        """The change as a fraction of the base; 0 if either side lacks the figure."""
        return (self.change or 0) / (self.base or 1)

    @property
    def status(self) -> Status:
        if self.base is None:
            return Status.UNCHANGED
        if self.change is None:  # a figure that went missing must not pass
            return Status.REGRESSED
        if abs(self.change) <= max(self.noise, self.threshold.allowance(self.base)) * (1 + 1e-9):
            return Status.UNCHANGED
        is_better = (self.change > 0) == (self.figure in (LIMIT, *HIGHER_IS_BETTER))
        return Status.IMPROVED if is_better else Status.REGRESSED

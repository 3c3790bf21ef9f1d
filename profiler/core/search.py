"""A search for the largest value of a setting that works."""

from typing import Annotated

from pydantic import Field

from profiler.core.value_types import Count, Data, StrictData, one_of

LIMIT = "limit"
"""The name under which a found limit is gated like a figure."""
Searchable = Annotated[
    str, one_of("max_model_len", "max_num_seqs", aliases={"batch_size": "max_num_seqs"})
]


class Search(StrictData):
    largest: Searchable = Field(
        "max_model_len", description="The setting to search: max_model_len or max_num_seqs."
    )
    up_to: Count | None = Field(None, description="The largest value to try.")
    max_starts: Count = Field(20, description="The most starts for each point.")


class SearchStep(Data):
    """A run's part in a search. One run of each search has the conclusion."""

    setting: str
    conclusion: str | None = None
    limit: int | None = None
    """The largest value that worked."""
    least_failing: int | None = None
    is_exact: bool = False

    @property
    def doubt(self) -> int:
        """How far above `limit` the real one may be, if the search did not close in on it."""
        return self.least_failing - self.limit - 1 if self.limit and self.least_failing else 0

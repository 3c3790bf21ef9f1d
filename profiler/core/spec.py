"""One point of a sweep, as the scenario asked for it."""

from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from profiler.core.fields import Count, Data, Release, Seconds, read_as
from profiler.core.kinds import ENGINE, as_list, one_of
from profiler.core.settings import Settings

CompileCacheChoice = Annotated[str, read_as(one_of("cold", "warm", "shared"))]


class _Strict(Data):
    model_config = ConfigDict(extra="forbid")


class EngineSpec(_Strict):
    name: Annotated[str, read_as(ENGINE)] = "vllm"
    version: Release | None = Field(None, description="Installed on demand if it is not at hand.")
    command: tuple[str, ...] | None = Field(
        None, description="Replaces `vllm serve`; the model and flags are appended."
    )


class Workload(_Strict):
    """Requests that are all in flight at once."""

    concurrency: Annotated[Count, Field(le=10_000)] = Field(
        4, description="Requests in flight together."
    )
    prompt_tokens: Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(as_list)] = (
        Field((256,), description="Exact prompt length, or several that the requests take in turn.")
    )
    output_tokens: Count = Field(16, description="Exact length of each answer.")

    @property
    def prompt_lengths(self) -> list[int]:
        """One length per request."""
        return list(islice(cycle(self.prompt_tokens), self.concurrency))


class Timeouts(_Strict):
    startup: Seconds = Field(1800, description="From launch until the server is healthy.")
    workload: Seconds = Field(600, description="For all requests to finish.")
    shutdown: Seconds = Field(20, description="Between SIGTERM and SIGKILL.")
    release: Seconds = Field(30, description="For device memory to return to its baseline.")


class RunSpec(_Strict):
    model: str
    """As written in the scenario: a Hub id or a path."""
    model_path: Path | None = Field(None, exclude=True)
    """Where a local model is on this machine."""
    engine: EngineSpec = Field(default_factory=EngineSpec)
    settings: Settings = Field(default_factory=Settings)
    env: dict[str, str] = Field(default_factory=dict)
    extra_args: tuple[str, ...] = ()
    workload: Workload | None = None
    compile_cache: CompileCacheChoice = "shared"
    """`cold`: an empty cache. `warm`: filled first. `shared`: the engine's own, as it is."""
    repeat: int = 0
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @property
    def model_source(self) -> str:
        """What to hand to the engine."""
        return str(self.model_path or self.model)

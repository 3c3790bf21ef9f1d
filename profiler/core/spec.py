"""One point of a sweep as the scenario asked for it, and the search for a limit."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from profiler.core.settings import NestedSettings, Settings
from profiler.core.value_types import (
    DEFAULT_ENGINE,
    Count,
    Data,
    Release,
    Seconds,
    StrictData,
    one_of,
)
from profiler.core.workload import AnyWorkload, CommandWorkload
from profiler.core.workload import Workload as Workload

CompileCacheChoice = Annotated[str, one_of("cold", "warm", "shared")]
ContainerRuntime = Annotated[str, one_of("docker", "apptainer")]
LIMIT = "limit"
"""The name under which a found limit is gated like a figure."""
Searchable = Annotated[
    str, one_of("max_model_len", "max_num_seqs", aliases={"batch_size": "max_num_seqs"})
]


class EngineSpec(StrictData):
    name: str = DEFAULT_ENGINE
    version: Release | None = Field(None, description="Installed on demand if it is not at hand.")
    install: str | None = Field(
        None,
        description="A build to install: a wheel's URL or path, a git URL, or a requirement.",
    )
    command: tuple[str, ...] | None = Field(
        None,
        description="Replaces `vllm serve` or TGI's launcher; the model and flags are appended.",
    )
    image: str | None = Field(None, description="A container image of vLLM or TGI, or a .sif file.")
    runtime: ContainerRuntime | None = Field(
        None, description="What runs the image. By default Docker, or else Apptainer."
    )

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """A run that needs none of these keys is stored as it was before they existed."""
        optional = ("install", "image", "runtime")
        fields = serialize(self).items()
        return {name: value for name, value in fields if value or name not in optional}


class Timeouts(StrictData):
    startup: Seconds = Field(1800, description="From launch until the server is healthy.")
    workload: Seconds = Field(600, description="For all requests to finish.")
    shutdown: Seconds = Field(20, description="Between SIGTERM and SIGKILL.")
    release: Seconds = Field(30, description="For device memory to return to its baseline.")


class RunSpec(StrictData):
    model: str
    """As written in the scenario: a Hub id or a path."""
    model_path: Path | None = Field(None, exclude=True)
    """Where a local model is on this machine."""
    engine: EngineSpec = Field(default_factory=EngineSpec)
    settings: NestedSettings = Field(default_factory=Settings)
    env: dict[str, str] = Field(default_factory=dict)
    extra_args: tuple[str, ...] = ()
    workloads: tuple[AnyWorkload, ...] = ()
    """They run one after another, in the same start."""
    compile_cache: CompileCacheChoice = "shared"
    """`cold`: an empty cache. `warm`: filled first. `shared`: the engine's own, as it is."""
    repeat: int = 0
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @model_validator(mode="before")
    @classmethod
    def _read_a_single_workload(cls, given: object) -> object:
        if not isinstance(given, Mapping) or "workload" not in given:
            return given
        fields = dict(given)
        single = fields.pop("workload")
        return fields if single is None else {"workloads": [single]} | fields

    @model_serializer(mode="wrap")
    def _write_a_single_workload(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """One burst or none is stored, and so hashed into the id, as the first release did."""
        fields = serialize(self)
        if len(self.bursts) == len(self.workloads) <= 1:
            fields["workload"] = next(iter(fields.pop("workloads", ())), None)
        return fields

    @property
    def workload(self) -> Workload | None:
        """The first burst, for code that was written when a run had only one."""
        return next(iter(self.bursts), None)

    @property
    def bursts(self) -> list[Workload]:
        """The workloads whose requests kvscope sends itself, and so knows the lengths of."""
        return [each for each in self.workloads if isinstance(each, Workload)]

    @property
    def commands(self) -> list[CommandWorkload]:
        return [each for each in self.workloads if isinstance(each, CommandWorkload)]

    @property
    def model_source(self) -> str:
        """What to hand to the engine."""
        return str(self.model_path or self.model)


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
    def gap(self) -> int:
        """How far above `limit` the real one may be, if the search did not close in on it."""
        return self.least_failing - self.limit - 1 if self.limit and self.least_failing else 0

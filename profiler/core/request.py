"""A question to the analytical model, and its answer."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from profiler.core.errors import InputError, did_you_mean
from profiler.core.fields import Release, Size, choice
from profiler.core.figures import Data, Figures, Outcome, RankFigures
from profiler.core.settings import Settings
from profiler.core.spec import Workload

CPU = "cpu"
"""In place of a GPU's name: the engine's CPU backend."""


class Request(Data):
    model_config = ConfigDict(extra="forbid")

    model: str
    gpu: str
    gpu_total_bytes: Size | None = None
    engine: Annotated[str, choice("vllm")] = "vllm"
    engine_version: Release | None = None
    settings: Settings = Field(default_factory=Settings)
    env: dict[str, str] = Field(default_factory=dict)
    extra_args: tuple[str, ...] = ()
    compile_cache: Annotated[str, choice("cold", "warm")] | None = None
    workload: Workload | None = None

    @property
    def on_cpu(self) -> bool:
        return self.gpu.lower() == CPU


class Prediction(Data):
    outcome: Outcome | None
    """None if the model cannot tell whether the engine starts."""
    reason: str | None = None
    """Why it would not start."""
    predicted: Figures
    ranks: tuple[RankFigures, ...] = ()
    warnings: tuple[str, ...] = ()


def parse_request(data: object) -> Request:
    """Raises InputError, naming each field that is wrong."""
    try:
        return Request.model_validate(data)
    except ValidationError as error:
        raise InputError(" ".join(map(_describe, error.errors()))) from error


def _describe(fault: ErrorDetails) -> str:
    path = [str(part) for part in fault["loc"]]
    if fault["type"] == "extra_forbidden":
        owners: dict[str, type[BaseModel]] = {"settings": Settings, "workload": Workload}
        owner = owners.get(path[0], Request)
        return f"Unknown key '{path[-1]}'. {did_you_mean(path[-1], owner.model_fields)}"
    if fault["type"] == "missing":
        return f"'{path[-1]}' is missing."
    cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{'.'.join(path) or 'The request'}: {cause}{'' if cause.endswith('?') else '.'}"

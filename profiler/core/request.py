"""A question to the analytical model, and its answer."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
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

    model: str = Field(min_length=1)
    gpu: Annotated[str, Field(coerce_numbers_to_str=True)]
    gpu_total_bytes: Size | None = None
    engine: Annotated[str, choice("vllm")] = "vllm"
    engine_version: Release | None = None
    settings: Settings = Field(default_factory=Settings)
    env: dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(default_factory=dict)
    extra_args: tuple[str, ...] = ()
    compile_cache: Annotated[str, choice("cold", "warm")] | None = None
    workload: Workload | None = None

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @property
    def on_cpu(self) -> bool:
        return self.gpu.lower() == CPU


class Baselines(Data):
    """Totals for all GPUs, to serve one request of full length."""

    model_bytes: int
    parameter_rule_bytes: int
    kv_rule_bytes: int


class Prediction(Data):
    outcome: Outcome | None
    """None if the model cannot tell whether the engine starts."""
    reason: str | None = None
    """Why it would not start."""
    predicted: Figures
    interval: dict[str, tuple[int | float, int | float]] = Field(default_factory=dict)
    """For each figure, the range that should hold nine in ten measurements."""
    longest_context: int | None = None
    """The largest max_model_len that the predicted pool and the model allow."""
    is_calibrated: bool = False
    """Whether the constants were fitted on this very release, GPU and layout."""
    engine_version: str | None = None
    gpu: str | None = None
    gpu_total_bytes: int | None = None
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """With the release's defaults filled in."""
    ranks: tuple[RankFigures, ...] = ()
    baselines: Baselines | None = None
    warnings: tuple[str, ...] = ()


def parse_request(data: object) -> Request:
    """Raises InputError, naming each field that is wrong."""
    if not isinstance(data, dict):
        raise InputError(
            'A request is an object such as {"model": "Qwen/Qwen3-8B", "gpu": "h100"}.'
        )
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

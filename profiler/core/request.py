"""The input of a prediction: a model, a GPU, an engine and its settings."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from profiler.core.errors import InputError, did_you_mean
from profiler.core.settings import NestedSettings, Settings
from profiler.core.value_types import (
    DEFAULT_ENGINE,
    Release,
    Size,
    StrictData,
    Text,
    as_list,
    choose,
    describe_errors,
    one_of,
)
from profiler.core.workload import AnyWorkload, Workload

CPU = "cpu"
"""In place of a GPU's name: the engine's CPU backend."""


def _word(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected text, got {repr(value)[:60]}")
    return str(value)


def _variables(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of names to values")
    return {str(name): _word(text) for name, text in value.items()}


_Word = Annotated[str, BeforeValidator(_word)]


class Request(StrictData):
    model: Text
    gpu: _Word
    gpu_total_bytes: Size | None = None
    engine: str = DEFAULT_ENGINE
    engine_version: Release | None = None
    settings: NestedSettings = Field(default_factory=Settings)
    env: Annotated[dict[str, str], BeforeValidator(_variables)] = Field(default_factory=dict)
    extra_args: Annotated[tuple[_Word, ...], BeforeValidator(as_list)] = ()
    compile_cache: Annotated[str, one_of("cold", "warm")] | None = None
    workload: Workload | None = None
    workloads: tuple[AnyWorkload, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_absent(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            raise ValueError(
                'A request is an object such as {"model": "Qwen/Qwen3-8B", "gpu": "h100"}.'
            )
        return {key: value for key, value in given.items() if value is not None or key not in _KEYS}

    @field_validator("engine", mode="before")
    @classmethod
    def _read_engine(cls, given: object, info: ValidationInfo) -> object:
        return choose(given, info.context) if info.context else given

    @property
    def all_workloads(self) -> tuple[AnyWorkload, ...]:
        return (self.workload, *self.workloads) if self.workload else self.workloads

    @property
    def on_cpu(self) -> bool:
        return self.gpu.lower() == CPU

    def replace(self, **changes: Any) -> Self:
        """A copy with `changes`, which are not validated."""
        return self.model_copy(update=changes)


_KEYS = frozenset(Request.model_fields)


def parse_request(data: object, engines: Collection[str]) -> Request:
    """Raises InputError, naming each field that is wrong. `engines` are the registry's names."""
    try:
        return Request.model_validate(data, context=engines)
    except ValidationError as error:
        items = data.items() if isinstance(data, Mapping) else ()
        given = [key for key, value in items if value is not None or key not in _KEYS]
        raise InputError(describe_errors(error, given, _describe_unknown)) from None


def _describe_unknown(key: str) -> str:
    return f"Unknown key '{key}'. {did_you_mean(key, _KEYS)}"

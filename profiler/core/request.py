"""A question to the analytical model."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from profiler.core import kinds
from profiler.core.errors import InputError, did_you_mean, sentence
from profiler.core.settings import Settings

if TYPE_CHECKING:
    from profiler.core.spec import Workload

CPU = "cpu"
"""In place of a GPU's name: the engine's CPU backend."""


class Request(NamedTuple):
    model: str
    gpu: str
    gpu_total_bytes: int | None = None
    engine: str = "vllm"
    engine_version: str | None = None
    settings: Settings = Settings()
    env: Mapping[str, str] = {}
    extra_args: tuple[str, ...] = ()
    compile_cache: str | None = None
    workload: "Workload | None" = None

    @property
    def on_cpu(self) -> bool:
        return self.gpu.lower() == CPU


def parse_request(data: object) -> Request:
    """Raises InputError, naming each field that is wrong. Null counts as absent."""
    if not isinstance(data, Mapping):
        raise InputError(
            'A request is an object such as {"model": "Qwen/Qwen3-8B", "gpu": "h100"}.'
        )
    faults = [f"'{name}' is missing." for name in ("model", "gpu") if data.get(name) is None]
    values = {}
    for name, value in data.items():
        if name not in _PARSERS:
            faults.append(f"Unknown key '{name}'. {did_you_mean(str(name), _PARSERS)}")
        elif value is not None:
            try:
                values[name] = _PARSERS[name](value)
            except ValueError as error:
                faults.append(sentence(str(error) if name == "settings" else f"{name}: {error}"))
    if faults:
        raise InputError(" ".join(faults))
    return Request(**values)


def _word(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(f"expected text, got {repr(value)[:60]}")
    return str(value)


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of names to values")
    return {str(name): _word(text) for name, text in value.items()}


def _workload(value: object) -> "Workload":
    from pydantic import ValidationError

    from profiler.core.spec import Workload

    try:
        return Workload.model_validate(value)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        raise ValueError(": ".join([*map(str, fault["loc"][:1]), cause])) from error


_PARSERS: dict[str, Callable[[object], Any]] = {
    "model": kinds.TEXT.parse,
    "gpu": _word,
    "gpu_total_bytes": kinds.SIZE.parse,
    "engine": kinds.ENGINE.parse,
    "engine_version": kinds.RELEASE.parse,
    "settings": Settings.parse,
    "env": _env,
    "extra_args": lambda value: tuple(map(_word, kinds.as_list(value))),
    "compile_cache": kinds.one_of("cold", "warm").parse,
    "workload": _workload,
}

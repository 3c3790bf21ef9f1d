"""How an engine is started and sent requests. All of it is pure."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler.core.machine import Machine
from profiler.core.settings import GRAPH_SETTINGS, Settings
from profiler.core.spec import RunSpec


@dataclass(frozen=True)
class Launch:
    """How to start one run, apart from the program, the model and the port."""

    settings: Settings
    """The spec's settings with our defaults for this machine."""
    args: tuple[str, ...]
    env: dict[str, str]
    notes: tuple[str, ...] = ()
    port_variables: tuple[str, ...] = ()
    """Each start sets these to free ports of its own."""
    socket_variables: tuple[str, ...] = ()
    """Each start sets these to paths in a folder of its own."""
    folders: tuple[Path, ...] = ()
    """kvscope's own folders that the server reads, which a container has to mount."""


@dataclass(frozen=True)
class Call:
    """An HTTP request to the server: a POST if it has a body."""

    path: str
    body: dict[str, Any] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    as_openai_event: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Translates each event of a streamed answer."""


class Launcher(ABC):
    """Only `launch` is required. The defaults suit a server with OpenAI's completions API."""

    health_path = "/health"
    prefix_cache_reset: Call | None = None
    """The request that empties an idle server's prefix cache, if there is one."""
    memory_variable_names = re.compile(r"(PYTORCH|NCCL|CUBLAS|CUDA_MODULE)_.*")

    @abstractmethod
    def launch(self, spec: RunSpec, version: str | None, machine: Machine) -> Launch:
        """Raises InputError for a setting that this version cannot express."""

    def with_sizes_as_settings(self, spec: RunSpec) -> RunSpec:
        """Turn each flag that takes more devices into its setting. Raises InputError."""
        return spec

    def without_inert_settings(self, spec: RunSpec, machine: Machine) -> tuple[RunSpec, str | None]:
        """Drop the settings that have no effect on this machine, and return a note on them."""
        if machine.backend == "cuda" or not set(GRAPH_SETTINGS) & set(spec.settings.given()):
            return spec, None
        changes = dict.fromkeys(GRAPH_SETTINGS) | {"cudagraph_mode": "NONE"}
        return (
            spec.model_copy(update={"settings": spec.settings.replace(**changes)}),
            "A CPU has no CUDA graphs, so runs that differ only in graph settings are one run.",
        )

    def model_args(self, model: str) -> tuple[str, ...]:
        return (model,)

    def address_args(self, host: str, port: int) -> tuple[str, ...]:
        return "--host", host, "--port", str(port)

    def environment(self, inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
        """The server's whole environment."""
        return {**inherited, **launch.env}

    def memory_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The part of an environment that can change the engine's memory."""
        names = filter(self.memory_variable_names.fullmatch, sorted(env))
        return {name: env[name] for name in names}

    def empty_cache_env(self, folder: Path) -> dict[str, str]:
        """Variables that move every compile cache into `folder`."""
        return {}

    def is_router(self, process_name: str) -> bool:
        """Whether a listening process of this name is the workers' sibling, not their parent."""
        return False

    def api_key(self, args: Sequence[str], env: Mapping[str, str]) -> str | None:
        """The key that a server started with `args` and `env` requires."""
        return None

    def was_reset(self, answer: str) -> bool:
        """Whether a successful answer to `prefix_cache_reset` means that the cache is empty."""
        return True

    def completion(self, model: str, prompt: Sequence[int], output_tokens: int) -> Call:
        """A streamed request of exact length."""
        body = {
            "model": model,
            "prompt": list(prompt),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return Call("/v1/completions", body)

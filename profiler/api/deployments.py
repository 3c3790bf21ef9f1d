"""Turn the servers of a deployment into requests, and into a scenario."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from profiler.core.errors import InputError
from profiler.core.figures import Outcome
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.core.units import counted
from profiler.deployments.containers import Given, Server
from profiler.deployments.sources import read_servers
from profiler.engines.registry import get_engine
from profiler.hardware import find_gpu
from profiler.hardware.offers import shipped_hardware


def servers_of(
    words: Sequence[str], env: Mapping[str, str], version: str | None
) -> list[Server | InputError]:
    return read_servers(words, Given(env=env, version=version))


def only_server(words: Sequence[str], env: Mapping[str, str], version: str | None) -> Server:
    first, *others = servers_of(words, env, version)
    if others:
        places = (str(e) if isinstance(e, InputError) else e.where for e in (first, *others))
        raise InputError(
            f"There are {len(others) + 1} servers, and this takes one. Give a file that has "
            f"only that one. They are: {'; '.join(places)}"
        )
    if isinstance(first, InputError):
        raise first
    return first


def fields_of(server: Server) -> dict[str, Any]:
    """Those of a request. It has a GPU only if the deployment names one."""
    line = server.line
    fields = {
        "model": line.model,
        "gpu": next(filter(None, map(_gpu_named, server.gpus)), None),
        "engine": server.engine,
        "engine_version": server.version,
        "settings": line.settings,
        "extra_args": line.extra_args,
        "env": line.env,
    }
    return {name: value for name, value in fields.items() if value}


def _gpu_named(label: str) -> str | None:
    if offer := next((e for e in shipped_hardware().instances if e.instance == label), None):
        return offer.gpu.name
    with suppress(InputError):
        return find_gpu(label).name
    return None


def within_its_limit(prediction: Prediction, request: Request, server: Server) -> Prediction:
    """Check the layout against the GPUs that the container gets."""
    settings = get_engine(request.engine).memory_model.prepare(request).settings
    used, limit = settings.device_count, server.gpu_limit
    warnings = [*server.warnings, *prediction.warnings]
    if limit and limit < used and not request.on_cpu:
        factors = " × ".join(f"{name} {size}" for name, size in settings.device_factors.items())
        reason = (
            f"It needs {used} GPUs ({factors}), and the container gets {limit}. Raise its limit, "
            "or change the layout."
        )
        prediction = replace(prediction, outcome=Outcome.INVALID_SETTINGS, reason=reason)
    elif limit and limit > used:
        idle = f"The container gets {counted(limit, 'GPU')}, and the server uses only {used}."
        warnings.insert(0, f"{idle} Raise tensor_parallel_size, or lower the limit.")
    return replace(prediction, warnings=tuple(warnings))

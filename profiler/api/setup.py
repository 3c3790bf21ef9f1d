"""Get started: check the machine, and write a first scenario."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from profiler.capture.checks import run_checks
from profiler.core.errors import InputError, did_you_mean
from profiler.core.files import LARGEST_DOCUMENT, read_whole, write_atomically
from profiler.core.machine import Check
from profiler.scenario import examples, scenario_schema


def doctor() -> Sequence[Check]:
    """Check what this machine can measure."""
    return run_checks()


def example_names() -> list[str]:
    return list(examples())


def init(name: str, out: Path | None = None) -> Path:
    """Write an example scenario to a file or into a folder, and return its path."""
    texts, name = examples(), name.removesuffix(".yaml")
    if name not in texts:
        raise InputError(f"There is no example '{name}'. {did_you_mean(name, texts)}")
    return _write(texts[name], name, out)


def init_from(words: Sequence[str], env: Mapping[str, str], out: Path | None = None) -> Path:
    """Write the scenario that measures a deployment's server, and return its path."""
    from profiler.api.deployments import fields_of, only_server
    from profiler.estimate import read_request
    from profiler.reporting.deployment import measuring_scenario

    server = only_server(words, env, None)
    text = measuring_scenario(read_request(fields_of(server) | {"gpu": ""}), server)
    return _write(text, "scenario", out)


def _write(text: str, name: str, out: Path | None) -> Path:
    path = out or Path()
    if path.is_dir():
        path /= f"{name}.yaml"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)
    elif path.stat().st_size > LARGEST_DOCUMENT or read_whole(path) != text.encode():
        raise InputError(f"{path} exists and differs from this scenario. Give --out another name.")
    return path


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a scenario file."""
    return scenario_schema()

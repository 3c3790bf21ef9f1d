"""Get started: check the machine, and write a first scenario."""

from collections.abc import Sequence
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
    path = out or Path()
    if path.is_dir():
        path /= f"{name}.yaml"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, texts[name])
    elif path.stat().st_size > LARGEST_DOCUMENT or read_whole(path) != texts[name].encode():
        raise InputError(f"{path} exists and differs from the example. Give --out another name.")
    return path


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a scenario file."""
    return scenario_schema()

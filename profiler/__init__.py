"""Measure and predict where an LLM server's memory goes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from profiler.core.errors import InputError, KvscopeError, MachineError
from profiler.core.version import VERSION

if TYPE_CHECKING:
    from profiler.api import (
        attach,
        bisect,
        calibrate,
        compare,
        import_logs,
        load_records,
        load_results,
        load_workloads,
        plan,
        predict,
        report,
        run,
    )

__version__ = VERSION
__all__ = [
    "InputError",
    "KvscopeError",
    "MachineError",
    "attach",
    "bisect",
    "calibrate",
    "compare",
    "import_logs",
    "load_records",
    "load_results",
    "load_workloads",
    "plan",
    "predict",
    "report",
    "run",
]


def __getattr__(name: str) -> Any:
    # The keeper and the sampler import this package too, and must start quickly.
    if name in __all__:
        return getattr(import_module("profiler.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

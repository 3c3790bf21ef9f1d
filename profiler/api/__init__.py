"""Every use case as a function, for the commands and for notebooks. There is a module per subject.

A module loads only when it is used, so that a prediction does not wait for pandas or httpx.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from profiler.api.bisection import bisect as bisect
    from profiler.api.estimates import predict as predict
    from profiler.api.importing import attach as attach
    from profiler.api.importing import import_logs as import_logs
    from profiler.api.notebook import calibrate as calibrate
    from profiler.api.notebook import compare as compare
    from profiler.api.notebook import plan as plan
    from profiler.api.notebook import report as report
    from profiler.api.reports import load_records as load_records
    from profiler.api.reports import load_results as load_results
    from profiler.api.reports import load_workloads as load_workloads
    from profiler.api.sweeps import run as run

_MODULE_OF_PUBLIC_NAME = {
    "attach": "importing",
    "bisect": "bisection",
    "calibrate": "notebook",
    "compare": "notebook",
    "import_logs": "importing",
    "load_records": "reports",
    "load_results": "reports",
    "load_workloads": "reports",
    "plan": "notebook",
    "predict": "estimates",
    "report": "notebook",
    "run": "sweeps",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF_PUBLIC_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_OF_PUBLIC_NAME[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

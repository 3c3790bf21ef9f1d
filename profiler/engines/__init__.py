"""One folder per serving engine: its flags, evidence reader, probe and sizing rules.

The folders have the names in `core.value_types.ENGINE_TITLES`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from profiler.architecture import Architecture
    from profiler.core.constants import Calibration
    from profiler.core.prediction import Sizing
    from profiler.core.request import Request
    from profiler.hardware import Gpu


def size_without_fitting(
    request: "Request", model: "Architecture", gpu: "Gpu | None", calibration: "Calibration"
) -> "Sizing":
    """For the engines that `calibrate` does not fit, which is all but vLLM."""
    sizing: Sizing = import_module(f"{__name__}.{request.engine}.sizing").size(
        request, model, gpu, calibration
    )
    return sizing

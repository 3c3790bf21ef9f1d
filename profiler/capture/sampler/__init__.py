"""Samples memory from a process of its own, where kvscope's work cannot delay a reading.

`client` is kvscope's side. `child` is the other process: it polls a `source` (`gpu` or `host`) and
writes through `recorder`.
"""

from typing import TYPE_CHECKING

__all__ = ["Sampler"]

if TYPE_CHECKING:
    from profiler.capture.sampler.client import Sampler
else:

    def __getattr__(name: str) -> object:
        # The child imports this package too, and would start far more slowly with pydantic.
        if name != "Sampler":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from profiler.capture.sampler.client import Sampler

        return Sampler

"""One line of `kvscope doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "missing"]
    """`warning`: runs work, with a limit. `missing`: the default run cannot work."""
    detail: str
    next_step: str | None = None

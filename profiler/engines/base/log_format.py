"""The form of the table that describes an engine's log.

Lines are matched with their spaces taken out, since wrapping a line loses some.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from profiler.core.diagnosis import FailureCause
from profiler.core.figures import Outcome, Phase

_PLACEHOLDER = re.compile(r"<<(\w+)>>")


class StartupStep(IntEnum):
    """What happens once in a start-up, in order. Seeing one again tells the next start-up."""

    BANNER = 1
    ARGUMENTS = 2
    ENGINE = 3
    WEIGHTS = 4
    POOL = 5
    END = 6


def without_spaces(text: str) -> str:
    return text.replace(" ", "")


@dataclass
class LineRule:
    keyword: str
    """Plain text that the line must hold."""
    rest: str = ""
    """A pattern for what follows. A group's name is the fact that it states, and `<<name>>` is
    such a group for a number. A name that ends in `_gib` is a size on the rank that printed it."""
    begins: Phase | None = None
    only_in: tuple[Phase, ...] = ()
    """The phases from which `begins` is entered; any if empty."""
    states: tuple[str, str] | None = None
    step: StartupStep | None = None
    is_fallback: bool = False
    """Its facts count only where no other line states them."""
    must_match: bool = False
    """A line with the keyword and not the rest is worth a warning."""
    key: str = field(init=False)
    pattern: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        self.key = without_spaces(self.keyword)
        number = r"(?P<\1>-?\\d(?:,?\\d){0,14}(?:\\.\\d{1,20})?)"
        self.pattern = re.compile(_PLACEHOLDER.sub(number, without_spaces(self.rest)))

    def match(self, compact_line: str) -> re.Match[str] | None:
        at = compact_line.find(self.key)
        return self.pattern.match(compact_line, at + len(self.key)) if at >= 0 else None


@dataclass(frozen=True)
class LogFormat:
    engine: str
    rules: tuple[LineRule, ...]
    failures: Mapping[str, Outcome]
    """The engine's own refusals."""
    traces: Mapping[str, Phase]
    """What in a traceback, or around it, shows where the engine was."""
    secondary_errors: tuple[str, ...]
    """Exceptions that only report an earlier one."""
    signature: str
    """In the path of its source files."""
    extra_keywords: tuple[str, ...] = ()
    """In the other lines that its reader wants to see."""
    error_numbers: tuple[str, ...] = ()
    """Patterns for the numbers in its error messages. `<<name>>` is a field of `FailureDetails`."""
    error_causes: Mapping[str, FailureCause] = field(default_factory=dict)
    """Text in an error message that tells its cause."""

    @property
    def keywords(self) -> tuple[str, ...]:
        """A line that has none of these says nothing."""
        known = (
            *(rule.keyword for rule in self.rules),
            *self.failures,
            *self.traces,
            *self.extra_keywords,
        )
        return (*known, *OUT_OF_MEMORY, *EXCEPTIONS)


EXCEPTIONS = ("Error", "Exception", "Value error, ")
OUT_OF_HOST_MEMORY = ("can't allocate memory", "std::bad_alloc")
OUT_OF_MEMORY = (
    "out of memory.",
    "CUDA out of memory",
    "HIP out of memory",
    "rror: out of memory",
    "[CUDA]: out of memory",
    "failure 2 'out of memory'",
    "failure 'out of memory'",
    "OutOfMemoryError: ",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "not enough GPU memory",
    *OUT_OF_HOST_MEMORY,
)

OUT_OF_MEMORY_OUTCOMES = {
    Phase.STARTUP: Outcome.OOM_LOAD,
    Phase.LOAD: Outcome.OOM_LOAD,
    Phase.PROFILE: Outcome.OOM_PROFILE,
    Phase.KV_ALLOCATION: Outcome.OOM_WARMUP,
    Phase.GRAPH_CAPTURE: Outcome.OOM_GRAPH_CAPTURE,
    Phase.WARMUP: Outcome.OOM_WARMUP,
    Phase.IDLE: Outcome.OOM_SERVING,
}

"""The types of the table that describes an engine's log.

Lines are matched with their spaces taken out, since wrapping a line loses some.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from profiler.core.diagnosis import FailureCause
from profiler.core.figures import Outcome, Phase

LEVEL = r"(?P<level>TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL)"
"""For use in `LogFormat.prefix`."""
_PLACEHOLDER = re.compile(r"<<(\w+)>>")


class StartupStep(IntEnum):
    """The steps that happen once in a start-up, in order. A repeat marks the next start-up."""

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
    """The phase that the line begins. `IDLE` means that the server is ready."""
    only_in: tuple[Phase, ...] = ()
    """The phases from which `begins` is entered; any if empty."""
    states: tuple[str, str] | None = None
    """The name and value of a fact that the line implies."""
    step: StartupStep | None = None
    is_fallback: bool = False
    """Its facts count only where no other line states them."""
    must_match: bool = False
    """Whether to warn about a line that has the keyword but does not match `rest`."""
    warning: str | None = None
    """What the record says of a start that printed the line."""
    key: str = field(init=False)
    pattern: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        self.key = without_spaces(self.keyword)
        number = r"(?P<\1>-?\\d(?:,?\\d){0,14}(?:\\.\\d{1,20})?)"
        self.pattern = re.compile(_PLACEHOLDER.sub(number, without_spaces(self.rest)))

    def match(self, compact_line: str) -> re.Match[str] | None:
        at = compact_line.find(self.key)
        return self.pattern.match(compact_line, at + len(self.key)) if at >= 0 else None


@dataclass(frozen=True, kw_only=True, eq=False)
class LogFormat:
    """All that is particular to one engine's log. Only `engine` and `rules` are required."""

    engine: str
    rules: tuple[LineRule, ...]

    prefix: re.Pattern[str] | None = None
    """What the engine's logger puts before a message. It has a group `level`, and may have a group
    `clock` for a time without a year, such as `01-02 03:04:05`."""
    json_prefix: Callable[[Mapping[str, object], str | None], str] = lambda record, level: ""
    """The same prefix for a JSON log record and its level. Empty if another program wrote it."""
    process_names: re.Pattern[str] | None = None
    """The names of the engine's processes, in tags such as `(NAME pid=7)`."""
    is_unique_process: Callable[[str], bool] = lambda name: True
    """Whether a server has only one process of this name."""
    signature: str | None = None
    """Text in the path of the engine's source files, which identifies it in a traceback."""

    failures: Mapping[str, Outcome] = field(default_factory=dict)
    """Text in the engine's own errors, with the outcome. PyTorch's errors are built in."""
    traces: Mapping[str, Phase] = field(default_factory=dict)
    """Text in or around a traceback that shows the phase in which the engine failed.
    `STARTUP` shows only that it had not started."""
    serving_traces: tuple[str, ...] = ()
    """Such text that only a server which has started can print."""
    components: Mapping[str, FailureCause] = field(default_factory=dict)
    """Text in or before a traceback that shows in which part of the model memory ran out."""
    secondary_errors: tuple[str, ...] = ()
    """Text in the exceptions that only report an earlier one."""
    error_numbers: tuple[str, ...] = ()
    """Patterns for the numbers in its error messages. `<<name>>` is a field of `FailureDetails`."""
    error_causes: Mapping[str, FailureCause] = field(default_factory=dict)
    """Text in an error message that tells its cause."""

    extra_keywords: tuple[str, ...] = ()
    """Text in the lines that the engine's parser needs although no rule names them."""
    usage_keyword: str | None = None
    """The keyword of a periodic line that goes on with the KV use, as in `41.5%`. An import
    reads only the highest of these lines."""
    progress_marks: tuple[str, ...] = ()
    """Text in its progress bars, which have no prefix but are no part of a wrapped line."""

    @property
    def keywords(self) -> tuple[str, ...]:
        """A line that has none of these is irrelevant."""
        traces = (*self.traces, *self.serving_traces, *self.components)
        own = (*(rule.keyword for rule in self.rules), *self.failures, *self.extra_keywords)
        return (*own, *traces, *OUT_OF_MEMORY, *KILLED, *EXCEPTIONS)

    def shows_serving(self, text: str) -> bool:
        return any(marker in text for marker in self.serving_traces)

    def phase_in(self, text: str) -> Phase | None:
        return next((phase for marker, phase in self.traces.items() if marker in text), None)

    def is_only_context(self, text: str) -> bool:
        """Whether the line states nothing, and only helps to read an error that may follow."""
        if phase := self.phase_in(text):
            return phase is Phase.STARTUP
        return any(marker in text for marker in self.components)

    def step_rule(self, text: str) -> LineRule | None:
        """Return the rule by which this line is a step of a start-up, if it is one."""
        compact = without_spaces(text)
        return next((rule for rule in self.rules if rule.step and rule.match(compact)), None)


EXCEPTIONS = ("Error", "Exception", "Value error, ")
OUT_OF_HOST_MEMORY = (
    "can't allocate memory",
    "Cannot allocate memory",
    "std::bad_alloc",
    "node running low on memory",  # Ray's memory monitor
    "killed due to memory pressure",
    "RayOutOfMemoryError",
    "ray.exceptions.OutOfMemoryError",
    "DefaultCPUAllocator: not enough memory",
    "ArrayMemoryError",
    "cc1plus: out of memory",
)
KILLED = {
    **dict.fromkeys(
        ("OOMKilled", "oom-kill event", "oom_kill event", "Out of memory: Killed process"),
        FailureCause.HOST_MEMORY,
    ),
    "MemoryError": FailureCause.HOST_MEMORY,  # Python's own, which has no message
    **dict.fromkeys(
        ("[code=137]", "Killed signal terminated program", "died due to signal 9"),
        FailureCause.COMPILER_KILLED,
    ),
    **dict.fromkeys(
        ("code 137", "status 137", "code: -9", "code -9", "exitcode=-9", "SIGKILL: 9", "Killed"),
        FailureCause.PROCESS_KILLED,
    ),
    **dict.fromkeys(
        ("Exit Code:    137", "Exited (137)", "Signal 9 (SIGKILL)", ": -9}"),
        FailureCause.PROCESS_KILLED,
    ),
}
"""What a kill leaves in a log, the most telling first."""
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

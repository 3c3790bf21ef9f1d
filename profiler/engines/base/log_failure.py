"""Finds and reads the error that ended an engine, ignoring errors that it recovered from."""

import re
from contextlib import suppress
from typing import Any

from profiler.core.diagnosis import FailureCause, FailureDetails
from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Failure
from profiler.core.units import parse_bytes
from profiler.engines.base.log_format import (
    KILLED,
    OUT_OF_HOST_MEMORY,
    OUT_OF_MEMORY,
    OUT_OF_MEMORY_OUTCOMES,
    LogFormat,
    without_spaces,
)
from profiler.engines.base.log_lines import LogLine

_EXCEPTION = re.compile(r"(?<![\w.])(?:[\w.]{0,80}(?:Error|Exception): |Value error, )\S")
_SOURCE_CODE = re.compile(r"\b(?:raise|except|assert) |(?:^|  |\()f?\"|  #")
_ADVICE = re.compile(r"\b(?:[Ii]f|may|might|avoid|prevent)\b|Warning: ")
_HARMLESS_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "WARNING")
_OUT_OF_MEMORY = tuple(map(without_spaces, OUT_OF_MEMORY))
_LONGEST_MESSAGE = 600
_PYTORCH_NUMBERS = (
    "Tried to allocate <<allocation_bytes>>",
    r"total capac\w+ of <<device_total_bytes>>",
    "<<device_total_bytes>> total capacity",
    "of which <<device_free_bytes>> is free",
    "; <<device_free_bytes>> free",
    "this process has <<process_bytes>>",
)
_PYTORCH_CAUSES = dict.fromkeys(OUT_OF_HOST_MEMORY, FailureCause.HOST_MEMORY)
_KILLS = {
    # A word of its own, so that code 1370 and "OOMKilled": false are none.
    text: re.compile(rf"(?<!\w){re.escape(text)}(?!\w|\W{{1,3}}false)")
    for text in KILLED
}
_COMPILERS = re.compile(r"(?i)\b(?:ninja|nvcc|cicc|cc1plus|ptxas|gcc)\b")
_ASIDE = re.compile(r"^\s*INFO: |NCCL (?:WARN|INFO) .*Cannot allocate memory")
"""A web server's line, which may quote a request, and NCCL's on memory that it cannot pin."""
_SIZE = r"([\d.]{1,12} [KMG]iB)"
_FIELD = re.compile(r"<<(\w+)>>")


def read_failure_details(message: str, log_format: LogFormat | None = None) -> FailureDetails:
    """Read the numbers in an error message: PyTorch's, and those of the engine's `log_format`."""
    causes = {**_PYTORCH_CAUSES, **(log_format.error_causes if log_format else {})}
    details: dict[str, Any] = {}
    for pattern in (*_PYTORCH_NUMBERS, *(log_format.error_numbers if log_format else ())):
        match = re.search(_FIELD.sub(_group_for, pattern), message)
        for name, text in match.groupdict().items() if match else ():
            with suppress(ValueError):
                number = _parse_number(name, text)
                if number >= 0 or name == "kv_available_bytes":
                    details.setdefault(name, number)
    with suppress(ValueError):
        details.setdefault("process_bytes", _own_among_processes(message))
    return FailureDetails(cause=next((causes[t] for t in causes if t in message), None), **details)


def _own_among_processes(message: str) -> int | None:
    """In a container PyTorch does not know its pid, and lists its own process with the others."""
    sizes = [parse_bytes(each) for each in re.findall(rf"Process \d+ has {_SIZE}", message)]
    allocated = re.search(rf"{_SIZE} is allocated by PyTorch", message)
    if len(sizes) < 2 or allocated is None:
        return None
    return min((each for each in sizes if each >= parse_bytes(allocated[1])), default=None)


def _group_for(placeholder: re.Match[str]) -> str:
    name = placeholder[1]
    if name.endswith("_bytes"):
        return rf"(?P<{name}>-?[\d.]{{1,12}}(?: ?(?:[KMG]iB|bytes)|(?=/[\d.]{{1,12}} GiB)))"
    is_fraction = name == "gpu_memory_utilization"
    return rf"(?P<{name}>[\d{'.' * is_fraction}]{{1,12}})\b"


def _parse_number(name: str, text: str) -> float:
    if name.endswith("_bytes"):
        is_bare = text[-1].isdigit()  # the first size of "18.9/21.98 GiB"
        return parse_bytes(text.replace("bytes", "B") + "GiB" * is_bare)
    return float(text)


def _kill_in(message: str) -> FailureCause | None:
    """The text is looked for first, since a pattern that opens with a lookbehind is slow."""
    found = (text for text, word in _KILLS.items() if text in message and word.search(message))
    return next((KILLED[text] for text in found), None)


def _shortened(message: str) -> str:
    is_long = len(message) > _LONGEST_MESSAGE
    return f"{message[: _LONGEST_MESSAGE - 2].rsplit(' ', 1)[0]} …" if is_long else message


class FailureTracker:
    def __init__(self, log_format: LogFormat) -> None:
        self._log_format = log_format
        self._known_errors = {
            without_spaces(text): kind for text, kind in log_format.failures.items()
        }
        self.cause: str | None = None
        """The first error of a known kind."""
        self.known_outcome: Outcome | None = None
        """Its outcome. None for an out-of-memory error, whose outcome depends on the phase."""
        self._phase = Phase.STARTUP
        self._traced: Phase | None = None
        self._trace_is_final = False
        self._last_exception: str | None = None
        self._was_serving = False
        self._component: FailureCause | None = None
        self._numbers_from = ""
        """The first error with PyTorch's numbers, which may follow a plainer one."""
        self._kills: dict[FailureCause, str] = {}

    def note_progress(self, is_recovery: bool) -> None:
        self._last_exception = None
        if is_recovery:
            self.cause = self.known_outcome = None
        if self.cause is None:
            self._traced, self._trace_is_final, self._component = None, False, None
            self._numbers_from, self._kills = "", {}

    def take(self, line: LogLine, compact: str, phase: Phase) -> bool:
        """Return whether the line is part of an error. `compact` is its text without spaces."""
        was_traced = self._note_context(line, phase)
        if line.level in _HARMLESS_LEVELS or _ASIDE.search(line.message, 0, _LONGEST_MESSAGE):
            return was_traced
        was_traced |= self._trace(line.text)
        message = line.message.strip()
        exception = _EXCEPTION.search(message, 0, _LONGEST_MESSAGE)
        lead = line.message.partition(exception[0])[0] if exception else line.message
        if _SOURCE_CODE.search(lead[:_LONGEST_MESSAGE]):
            return was_traced
        kill = _kill_in(message)
        may_quote_a_request = exception and phase is Phase.IDLE
        if kill and not (kill is FailureCause.HOST_MEMORY and may_quote_a_request):
            self._kills.setdefault(kill, message)
            return True
        if exception and line.engine is None:
            message = message[exception.start() :]  # drops a prefix that we do not know
        known_outcome = next(
            (kind for text, kind in self._known_errors.items() if text in compact), None
        )
        is_out_of_memory = any(text in compact for text in _OUT_OF_MEMORY) and not _ADVICE.search(
            re.split("(?i)memory", lead, maxsplit=1)[0]
        )
        if phase is Phase.IDLE and not is_out_of_memory:
            return False  # a request's own error
        if known_outcome or is_out_of_memory:
            self._note_cause(message, known_outcome, phase)
        elif exception and self.cause is None:
            is_secondary = any(text in message for text in self._log_format.secondary_errors)
            if not is_secondary or self._last_exception is None:
                self._last_exception = message
        return bool(known_outcome or is_out_of_memory or exception or was_traced)

    def _note_cause(self, message: str, known_outcome: Outcome | None, phase: Phase) -> None:
        if self.cause is None:
            self.cause, self._phase = message, phase
            self.known_outcome = known_outcome
            self._trace_is_final = self._traced not in (None, Phase.STARTUP)
        if not self._numbers_from and self.known_outcome is None and "Tried to allo" in message:
            self._numbers_from = message

    def _note_context(self, line: LogLine, phase: Phase) -> bool:
        """Note what shows that the server had started, or which part of the model was running."""
        components = self._log_format.components
        component = next((cause for text, cause in components.items() if text in line.text), None)
        if component and not self._numbers_from:
            self._component = component
        shows_serving = self._log_format.shows_serving(line.text)
        is_outer = shows_serving or self._log_format.phase_in(line.text) not in (None, Phase.LOAD)
        if is_outer and not component and self.cause is None:
            self._component = None  # it was of an earlier step, or only called the model
        self._was_serving |= shows_serving and phase is not Phase.IDLE
        return bool(component) or shows_serving

    def _trace(self, text: str) -> bool:
        """Note the phase that a traceback's frame shows.

        Frames come outermost first. A profile run calls the code of every other phase, and every
        phase calls the code that serves a step, so those inner frames do not count.
        """
        phase = self._log_format.phase_in(text)
        if phase is None or self._trace_is_final:
            return False
        says_less = phase in (Phase.IDLE, Phase.STARTUP) and self._traced is not None
        if self._traced is not Phase.PROFILE and not says_less:
            self._traced = phase
        return True

    def failure_in(self, phase: Phase) -> Failure | None:
        if self.cause is None:
            return self._other_failure(Phase.IDLE if self._was_serving else phase)
        stage = self._stage()
        details = read_failure_details(f"{self.cause} {self._numbers_from}", self._log_format)
        outcome = self.known_outcome or OUT_OF_MEMORY_OUTCOMES[stage]
        if self.known_outcome is None:
            is_unknown = stage is Phase.STARTUP
            outcome = Outcome.ERROR if is_unknown else outcome
            more = {
                "cause": details.cause or self._component,
                "stage_is_unknown": is_unknown or None,
            }
            details = details.model_copy(update=more)
        return Failure(outcome, _shortened(self.cause), stage, details)

    def _other_failure(self, phase: Phase) -> Failure | None:
        """A kill explains the errors around it."""
        cause = next((each for each in KILLED.values() if each in self._kills), None)
        message = self._kills[cause] if cause else self._last_exception
        if message is None:
            return None
        is_compiling = _COMPILERS.search(f"{message} {self._last_exception}")
        if cause is FailureCause.PROCESS_KILLED and is_compiling:
            cause = FailureCause.COMPILER_KILLED
        details = read_failure_details(message, self._log_format)
        details = details.model_copy(update={"cause": cause or details.cause})
        stage = self._traced if phase is Phase.STARTUP and self._traced else phase
        return Failure(Outcome.ERROR, _shortened(message), stage, details)

    def _stage(self) -> Phase:
        if self._was_serving and self._traced in (None, Phase.IDLE):
            return Phase.IDLE
        if self._phase is Phase.IDLE or self._traced is None or self._traced is Phase.STARTUP:
            return self._phase
        if self._traced is Phase.IDLE and self._phase in (Phase.LOAD, Phase.PROFILE):
            return self._phase  # the traceback lacks the outer frames of the profile run
        return self._traced

"""Tells the error that ended an engine from the errors that it got over."""

import re

from profiler.core.evidence import Failure
from profiler.core.figures import Outcome, Phase
from profiler.engines.logs.entries import Entry
from profiler.engines.logs.rules import OUT_OF_MEMORY, OUT_OF_MEMORY_OUTCOMES, Grammar, squeezed

_EXCEPTION = re.compile(r"(?<![\w.])(?:[\w.]{0,80}(?:Error|Exception): |Value error, )\S")
_SOURCE_CODE = re.compile(r"\b(?:raise|except|assert) |(?:^|  |\()f?\"|  #")
_ADVICE = re.compile(r"\b(?:[Ii]f|may|might|avoid|prevent)\b|Warning: ")
_HARMLESS_LEVELS = ("TRACE", "DEBUG", "INFO", "WARN", "WARNING")
_OUT_OF_MEMORY = tuple(map(squeezed, OUT_OF_MEMORY))
_LONGEST_MESSAGE = 600


class FailureWatch:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._refusals = {squeezed(text): kind for text, kind in grammar.failures.items()}
        self.cause: str | None = None
        """The first error of a known kind."""
        self.refusal: Outcome | None = None
        """Its kind, unless it is a lack of memory."""
        self._phase = Phase.STARTUP
        self._traced: Phase | None = None
        self._trace_is_final = False
        self._last_exception: str | None = None

    def note_progress(self, is_recovery: bool) -> None:
        self._last_exception = None
        if is_recovery:
            self.cause = self.refusal = None
        if self.cause is None:
            self._traced, self._trace_is_final = None, False

    def take(self, entry: Entry, flat: str, phase: Phase) -> bool:
        """`flat` is the line without its spaces."""
        if entry.level in _HARMLESS_LEVELS:
            return False
        was_traced = self._trace(entry.text)
        message = entry.message.strip()
        exception = _EXCEPTION.search(message, 0, _LONGEST_MESSAGE)
        lead = entry.message.partition(exception[0])[0] if exception else entry.message
        if _SOURCE_CODE.search(lead[:_LONGEST_MESSAGE]):
            return was_traced
        if exception and entry.engine is None:
            message = message[exception.start() :]  # drops a prefix that we do not know
        refusal = next((kind for text, kind in self._refusals.items() if text in flat), None)
        lacks_memory = any(text in flat for text in _OUT_OF_MEMORY) and not _ADVICE.search(
            re.split("(?i)memory", lead, maxsplit=1)[0]
        )
        if phase is Phase.IDLE and not lacks_memory:
            return False  # a request's own error
        if (refusal or lacks_memory) and self.cause is None:
            self.cause, self._phase = message[:_LONGEST_MESSAGE], phase
            self.refusal = refusal
            self._trace_is_final = self._traced is not None
        elif exception and self.cause is None:
            is_aftermath = any(text in message for text in self._grammar.aftermath)
            if not is_aftermath or self._last_exception is None:
                self._last_exception = message[:_LONGEST_MESSAGE]
        return bool(refusal or lacks_memory or exception or was_traced)

    def _trace(self, text: str) -> bool:
        """Frames come outermost first. A profile run calls all else, and all call a step."""
        traces = self._grammar.traces
        phase = next((phase for marker, phase in traces.items() if marker in text), None)
        if phase is None or self._trace_is_final:
            return False
        is_inner = phase is Phase.IDLE and self._traced is not None
        if self._traced is not Phase.PROFILE and not is_inner:
            self._traced = phase
        return True

    @property
    def knows_the_stage(self) -> bool:
        return bool(self.refusal or self._traced) or self._phase is not Phase.STARTUP

    def verdict(self, phase: Phase) -> Failure | None:
        if self.cause is None:
            message = self._last_exception
            return None if message is None else Failure(Outcome.ERROR, message, phase)
        stage = self._stage()
        return Failure(self.refusal or OUT_OF_MEMORY_OUTCOMES[stage], self.cause, stage)

    def _stage(self) -> Phase:
        if self._phase is Phase.IDLE or self._traced is None:
            return self._phase
        if self._traced is Phase.IDLE and self._phase in (Phase.LOAD, Phase.PROFILE):
            return self._phase  # the frames of a step, cut off from the profile run that took it
        return self._traced

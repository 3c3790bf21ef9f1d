"""The errors that become a message and an exit code instead of a traceback."""

from collections.abc import Iterable


class KvscopeError(Exception):
    """Its text names the cause and the next step."""

    exit_code = 3


class GateError(KvscopeError):
    """A gate failed, and has already said why."""

    exit_code = 1


class InputError(KvscopeError):
    """Something that the user gave us is wrong."""

    exit_code = 2


class NotModelledError(InputError):
    """The request may be right, but the memory model cannot answer it."""


class MachineError(KvscopeError):
    """The machine, the network or an engine's installation let us down."""

    exit_code = 3


class SimulationError(MachineError):
    """A simulated start broke. That says nothing about the same start on a real GPU."""


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the nearest choice, or all choices when none is near."""
    from difflib import get_close_matches

    known = sorted(choices)
    if nearest := get_close_matches(word, known, n=1, cutoff=0.55):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(known)}."

"""Finds out which engine is behind an address."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from profiler.architecture import Architecture
from profiler.capture.remote import Remote, StatusError, UnreachableError
from profiler.core.account import Account
from profiler.core.errors import InputError, MachineError
from profiler.core.evidence import LoadReading, Testimony
from profiler.core.value_types import ENGINE_TITLES
from profiler.engines.tgi import served as tgi
from profiler.engines.vllm import served as vllm

_KEY_VARIABLES = ("KVSCOPE_API_KEY", "VLLM_API_KEY")
_NOT_ALLOWED = (401, 403)


class Served(Protocol):
    """Reads an engine's public pages. Those are by the name of the file that they are saved in."""

    NAME: str
    PAGES: dict[str, str]

    def recognises(self, pages: Mapping[str, str]) -> bool: ...

    def account(self, pages: Mapping[str, str], command: Sequence[str]) -> Account: ...

    def testimony(self, pages: Mapping[str, str], model: Architecture | None) -> Testimony: ...

    def read_load(self, page: str) -> LoadReading: ...


class Greeting(NamedTuple):
    served: Served
    pages: dict[str, str]
    warnings: list[str]


def api_key_in(variable: str | None) -> str | None:
    for name in [variable] if variable else _KEY_VARIABLES:
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds characters that no API key has. Set it again.")
            return key
    if variable:
        raise InputError(
            "--api-key-env names no variable that is set. Export the key, and give the "
            "variable's name, not the key."
        )
    return None


def greet(remote: Remote, engine: str | None, has_key: bool) -> Greeting:
    known: tuple[Served, ...] = (vllm, tgi)
    candidates = [each for each in known if engine in (None, each.NAME)]
    about_key = "Check the API key." if has_key else f"Put its API key in {_KEY_VARIABLES[0]}."
    every_refusal: list[StatusError] = []
    for served in candidates:
        pages, refusals = _fetch(remote, served.PAGES)
        if served.recognises(pages):
            warnings = [f"{each}. {about_key}" for each in refusals if each.status in _NOT_ALLOWED]
            return Greeting(served, pages, warnings)
        every_refusal += refusals
    statuses = {each.status for each in every_refusal}
    if statuses.intersection(_NOT_ALLOWED):
        raise InputError(f"{remote.address} refuses us (HTTP 401 or 403). {about_key}")
    if any(status >= 500 for status in statuses):
        raise MachineError(
            f"{remote.address} answers HTTP {max(statuses)}. Try again once the server is ready."
        )
    titles = " or ".join(ENGINE_TITLES[each.NAME] for each in candidates)
    details = f" ({'; '.join(map(str, every_refusal))})" if every_refusal else ""
    raise InputError(
        f"{remote.address} does not answer as {titles} does{details}. Give the address of the "
        "server itself, not that of a gateway."
    )


def _fetch(remote: Remote, paths: Mapping[str, str]) -> tuple[dict[str, str], list[StatusError]]:
    pages, refusals = {}, []
    for name, path in paths.items():
        try:
            pages[name] = remote.get(path)
        except StatusError as error:
            refusals.append(error)
        except UnreachableError as error:
            if not pages:
                raise MachineError(
                    f"Cannot reach {remote.address}: {str(error).rstrip('.')}. Check the address, "
                    "and that the server has finished starting."
                ) from error
    return pages, refusals

"""Decides which Python runs Transformers. It installs nothing and uses no network."""

import sys

from packaging.version import Version

from profiler.capture.install.choice import EngineChoice, require_program
from profiler.capture.install.environment import Environment
from profiler.capture.install.existing import installed_version, is_python
from profiler.core.errors import InputError
from profiler.core.machine import Backend
from profiler.core.spec import EngineSpec
from profiler.engines.transformers.job import PINNED_RELEASE
from profiler.engines.transformers.launcher import CHILD

_OLDEST_RELEASE = "4.51.0"


def choose(spec: EngineSpec, backend: Backend) -> EngineChoice:
    """Prefer the scenario's Python, then our own, then one that kvscope manages."""
    if spec.version and Version(spec.version) < Version(_OLDEST_RELEASE):
        raise InputError(
            f"engine.version: Transformers {spec.version} is too old. "
            f"Ask for {_OLDEST_RELEASE} or later, or leave the version out."
        )
    if spec.command is not None:
        return _from_command(spec.command, spec.version)
    own, notes = sys.executable, []
    if (found := installed_version(own, "transformers")) and (
        torch := installed_version(own, "torch")
    ):
        objection = _unfit(found, spec.version)
        if backend == "cuda" and torch.local == "cpu":
            objection = "its PyTorch is a CPU build, and this run has an NVIDIA GPU"
        if objection is None:
            return EngineChoice((own, str(CHILD)), found.public, "path", ready=True)
        notes.append(f"Not using {own}: {objection}.")
    environment = Environment.for_release(spec.version or PINNED_RELEASE, backend, "transformers")
    return EngineChoice(
        (str(environment.python), str(CHILD)),
        environment.version,
        "managed",
        ready=environment.ready,
        notes=tuple(notes),
        environment=environment,
    )


def _from_command(command: tuple[str, ...], asked: str | None) -> EngineChoice:
    otherwise = "leave engine.command out and kvscope installs Transformers itself"
    require_program(command, otherwise)
    if len(command) == 1 and is_python(command[0]):  # a wrapper is never run to ask
        found = installed_version(command[0], "transformers")
        if found is None or (objection := _unfit(found, asked)):
            cause = objection if found else "it has no transformers"
            raise InputError(
                f"engine.command: cannot use {command[0]}: {cause}. Correct that, or {otherwise}."
            )
        asked = found.public
    return EngineChoice((*command, str(CHILD)), asked, "command", ready=True)


def _unfit(found: Version, asked: str | None) -> str | None:
    if asked and Version(found.public) != Version(Version(asked).public):
        return f"it has Transformers {found.public}, and the scenario asks for {asked}"
    if found < Version(_OLDEST_RELEASE):
        return f"it has Transformers {found.public}, and kvscope needs {_OLDEST_RELEASE} or later"
    return None

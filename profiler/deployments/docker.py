"""The containers of a `docker run` line and of a Compose file."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from profiler.deployments.containers import Container
from profiler.deployments.files import as_text, read_text
from profiler.deployments.shell import expand, split
from profiler.engines.base.packaging import Document

PROGRAMS = ("docker", "podman", "nerdctl")
_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|rmi|detach|interactive|tty|privileged|init|read-only|publish-all|quiet"
    r"|replace|no-healthcheck|oom-kill-disable|sig-proxy)"
)
_LONG_NAMES = {"-e": "--env", "-v": "--volume"}


def container_of_line(
    words: Sequence[str], env: Mapping[str, str], where: str, folder: Path
) -> Container | None:
    """None unless the command is `docker run`. `env` has the variables of the user's shell."""
    words = [
        word
        for before, word in pairwise(["", *words])
        if word != "container" or before not in PROGRAMS
    ]
    runs = (
        n
        for n, pair in enumerate(pairwise(words))
        if pair[1] == "run" and Path(pair[0]).name in PROGRAMS
    )
    if (at := next(runs, None)) is None:
        return None
    rest, options = list(words[at + 2 :]), list[tuple[str, str]]()
    while rest and rest[0].startswith("-"):
        flag = rest.pop(0)
        if _SWITCH.fullmatch(flag):
            continue
        if flag.startswith("--"):
            flag, is_joined, value = flag.partition("=")
        else:
            flag, value = flag[:2], flag[2:].removeprefix("=")
            is_joined = value
        options.append(
            (_LONG_NAMES.get(flag, flag), value if is_joined or not rest else rest.pop(0))
        )

    def values(name: str) -> list[str]:
        return [value for flag, value in options if flag == name]

    variables = _env_files(values("--env-file"), folder) | _variables(values("--env"), env)
    return Container(
        where,
        "".join(rest[:1]),
        values("--entrypoint")[-1:],
        rest[1:],
        variables,
        _gpu_count("".join(values("--gpus")[-1:])),
        mounts=_mounts(values("--volume"), folder),
        folder=folder,
    )


def compose_containers(
    document: Document, env: Mapping[str, str], name: str, folder: Path
) -> Iterator[Container]:
    """As in Compose, variables come from the shell, and then from a `.env` file."""
    known = _env_files([".env"], folder) | dict(os.environ) | dict(env)

    def text(value: object) -> str:
        return "$".join(expand(part, known) for part in as_text(value).split("$$"))

    def words(value: Any) -> list[str]:
        return list(map(text, value)) if isinstance(value, list) else split(text(value))

    for service, keys in document["services"].items():
        listed = keys.get("environment") or []
        if isinstance(listed, dict):
            listed = [n if v is None else f"{n}={as_text(v)}" for n, v in listed.items()]
        files = keys.get("env_file") or []
        files = [each["path"] if isinstance(each, dict) else each for each in _as_list(files)]
        volumes = [
            f"{each.get('source')}:{each['target']}" if isinstance(each, dict) else each
            for each in keys.get("volumes") or ()
        ]
        yield Container(
            f"{name}: {service}",
            text(keys.get("image")),
            words(keys.get("entrypoint")),
            words(keys.get("command")),
            _env_files(list(map(text, files)), folder) | _variables(list(map(text, listed)), known),
            _compose_gpus(keys),
            mounts=_mounts(list(map(text, volumes)), folder),
            folder=folder,
            warnings=["What it extends is not read."] * ("extends" in keys),
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _variables(assignments: Sequence[str], outer: Mapping[str, str]) -> dict[str, str]:
    """A name alone passes on the variable of the shell."""
    parts = (each.partition("=") for each in assignments)
    return {name: value if equals else outer.get(name, f"${name}") for name, equals, value in parts}


def _env_files(names: Sequence[str], folder: Path) -> dict[str, str]:
    paths = (path for name in names if (path := folder / name).is_file())
    found = (
        dotenv_values(stream=io.StringIO(read_text(path)), interpolate=False) for path in paths
    )
    return {name: value for each in found for name, value in each.items() if value is not None}


def _mounts(volumes: Sequence[str], folder: Path) -> dict[str, str | Path]:
    parts = (re.sub(r"^\$(\(pwd\)|\{?PWD\}?)", ".", each).split(":") for each in volumes)
    return {each[1]: folder / os.path.expanduser(each[0]) for each in parts if each[1:]}  # noqa: PTH111


def _gpu_count(gpus: str) -> int | None:
    if counted := re.fullmatch(r"\"?(?:count=)?(\d+)\"?", gpus):
        return int(counted[1])
    listed = re.fullmatch(r"\"?device=([\w-]+(?:,[\w-]+)*)\"?", gpus)
    return listed[1].count(",") + 1 if listed and listed[1] != "all" else None


def _compose_gpus(service: Document) -> int | None:
    resources = (service.get("deploy") or {}).get("resources") or {}
    devices = (resources.get("reservations") or {}).get("devices") or service.get("gpus")
    for device in devices if isinstance(devices, list) else ():
        ids = ",".join(map(as_text, device.get("device_ids") or ()))
        return _gpu_count(f"device={ids}" if ids else as_text(device.get("count")))
    return None

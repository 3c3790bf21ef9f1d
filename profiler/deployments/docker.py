"""The containers of a `docker run` line and of a Compose file."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from profiler.core.errors import InputError
from profiler.core.value_types import as_list
from profiler.deployments.containers import Container
from profiler.deployments.files import as_text, read_documents, read_text
from profiler.deployments.shell import expand, split
from profiler.engines.base.packaging import Document

PROGRAMS = ("docker", "podman", "nerdctl")
_SHORT_SWITCHES = "ditPq"
_SWITCH = re.compile(
    rf"-[{_SHORT_SWITCHES}]+|--(rm|rmi|detach|interactive|tty|privileged|init|read-only|publish-all|quiet"
    r"|replace|no-healthcheck|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket"
    r"|env-host|no-hosts)"
)
_QUOTED = re.compile(r"""(?<![^\s=])(?:'[^']*'|"(?:[^"\\]|\\.)*")""", re.S)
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
            letters = flag[1:].lstrip(_SHORT_SWITCHES)  # as in -dp 8000:8000
            flag, value = f"-{letters[:1]}", letters[1:].removeprefix("=")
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
        _gpu_count("".join(values("--gpus")[-1:])) or _device_count(values("--device")),
        mounts=_mounts([*values("--volume"), *map(_as_volume, values("--mount"))], folder),
        folder=folder,
        warnings=_on_missing(values("--env-file"), folder),
    )


def compose_containers(
    document: Document, env: Mapping[str, str], name: str, folder: Path
) -> Iterator[Container]:
    """As in Compose, variables come from the shell, and then from a `.env` file."""
    known = _env_files([".env"], folder) | dict(os.environ) | dict(env)

    def text(value: object) -> str:
        return "$".join(expand(part, known) for part in as_text(value).split("$$"))

    def words(value: Any) -> list[str]:
        if isinstance(value, list):
            return list(map(text, value))
        if "#" in _QUOTED.sub("", text(value)).split():
            raise InputError(
                "A command has a # inside its text. That is no comment in YAML, and the server "
                "would get it as an argument. Move the comment out of the command."
            )
        return split(text(value))

    for service in document["services"]:
        keys = _with_its_base(document, service, folder)
        listed = [n if v is None else f"{n}={text(v)}" for n, v in keys["environment"].items()]
        files = as_list(keys.get("env_file") or [])
        files = [text(each["path"] if isinstance(each, dict) else each) for each in files]
        volumes = [
            f"{each.get('source')}:{each['target']}" if isinstance(each, dict) else each
            for each in keys.get("volumes") or ()
        ]
        yield Container(
            f"{name}: {service}",
            text(keys.get("image") or (service if "build" in keys else "")),
            words(keys.get("entrypoint")),
            words(keys.get("command")),
            _env_files(files, folder) | _variables(listed, known),
            _compose_gpus(keys, text),
            mounts=_mounts(list(map(text, volumes)), folder) | _configs(keys, document, folder),
            folder=folder,
            warnings=_on_missing(files, folder),
        )


def _with_its_base(document: Document, service: str, folder: Path) -> Document:
    """A service's keys over those of the one that it extends. Its environment is a mapping."""
    keys, base = document["services"][service] or {}, {"environment": dict[str, Any]()}
    if extends := keys.get("extends"):
        extends = extends if isinstance(extends, dict) else {"service": extends}
        if file := extends.get("file"):
            document = read_documents(read_text(folder / file), file)[0]
            folder = (folder / file).parent
        base = _with_its_base(document, extends["service"], folder)
    env = keys.get("environment") or {}
    if isinstance(env, list):
        parts = (each.partition("=") for each in env)
        env = {name: value if equals else None for name, equals, value in parts}
    return base | keys | {"environment": base["environment"] | env}


def _configs(service: Document, document: Document, folder: Path) -> dict[str, str | Path]:
    files: dict[str, str | Path] = {}
    for each in service.get("configs") or ():
        use = each if isinstance(each, dict) else {"source": each}
        config = (document.get("configs") or {}).get(use["source"]) or {}
        if source := folder / config["file"] if "file" in config else config.get("content"):
            files[use.get("target", f"/{use['source']}")] = source
    return files


def _on_missing(env_files: Sequence[str], folder: Path) -> list[str]:
    missing = (name for name in env_files if not (folder / name).is_file())
    return [f"{name} was not found, so its variables are unknown." for name in missing]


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


def _as_volume(mount: str) -> str:
    keys = dict(each.partition("=")[::2] for each in mount.split(","))
    source = keys.get("source") or keys.get("src")
    target = keys.get("target") or keys.get("destination") or keys.get("dst")
    return f"{source}:{target}" if source and target else ""


def _gpu_count(gpus: str) -> int | None:
    """None for all of them."""
    gpus = re.sub(r",?(capabilities|driver)=.*", "", gpus.replace('"', "").replace("'", ""))
    if counted := re.fullmatch(r"(?:count=)?(\d+)", gpus):
        return int(counted[1])
    listed = re.fullmatch(r"device=([\w-]+(?:, ?[\w-]+)*)", gpus)
    return listed[1].count(",") + 1 if listed and "all" not in listed[1] else None


def _device_count(devices: Sequence[str]) -> int | None:
    """Podman names each GPU as a device, such as nvidia.com/gpu=0."""
    ids = [each.partition("=")[2] for each in devices if each.startswith("nvidia.com/gpu=")]
    return _gpu_count(f"device={','.join(ids)}")


def _compose_gpus(service: Document, text: Callable[[object], str]) -> int | None:
    resources = (service.get("deploy") or {}).get("resources") or {}
    devices = (resources.get("reservations") or {}).get("devices") or service.get("gpus")
    counts = []
    for device in devices if isinstance(devices, list) else ():
        ids = [text(each).removeprefix("nvidia.com/gpu=") for each in device.get("device_ids", ())]
        counts.append(_gpu_count(f"device={','.join(ids)}" if ids else text(device.get("count"))))
    return sum(filter(None, counts)) if counts and all(counts) else None

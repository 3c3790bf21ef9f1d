"""Finds the server in a container, whichever kind of file described the container."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from profiler.architecture.config import hub_id_of, local_path
from profiler.core.errors import InputError
from profiler.deployments.files import read_documents, read_text
from profiler.deployments.shell import commands_in, script_of, split, unresolved_in
from profiler.engines.base import CommandLine, Engine
from profiler.engines.base.packaging import MODEL_MOUNT, Document, Packaging, Surroundings
from profiler.engines.registry import all_engines

_MOST_NESTED_SCRIPTS = 3
_OTHER_WORK = re.compile(r"download|\bbench\b|\bray start\b")
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Container:
    where: str
    image: str = ""
    entrypoint: Sequence[str] = ()
    """Empty for the image's own."""
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    gpu_limit: int | None = None
    gpus: Sequence[str] = ()
    """What the file says of the kind of GPU: names of cards or of instances."""
    mounts: Mapping[str, str | Path] = field(default_factory=dict)
    """By the path in the container: a file's text, or a file or folder of this machine."""
    folder: Path = Path()
    """That of the file."""
    spans_hosts: bool = False
    warnings: Sequence[str] = ()

    def find(self, path: str) -> str | Path | None:
        """What the container has at this path, as far as this machine shows."""
        inside = PurePosixPath(path)
        for mount, source in self.mounts.items():
            if inside == PurePosixPath(mount) and isinstance(source, str):
                return source
            if inside.is_relative_to(mount) and isinstance(source, Path):
                return local_path(str(source / inside.relative_to(mount)))
        return None if self.image else local_path(path) or local_path(str(self.folder / path))


class Given(NamedTuple):
    """What the user adds to a deployment, and which wins over it."""

    flags: Sequence[str] = ()
    env: Mapping[str, str] = {}
    version: str | None = None


class Server(NamedTuple):
    where: str
    engine: str
    version: str | None
    image: str | None
    line: CommandLine
    gpu_limit: int | None
    """None if the file sets none, or the server spans several hosts."""
    gpus: Sequence[str]
    warnings: Sequence[str]
    added_settings: Sequence[str]
    """The names of those that the user gave after the deployment."""


class _Start(NamedTuple):
    engine: Engine
    packaging: Packaging
    args: Sequence[str]
    around: Surroundings


def servers_in(container: Container, given: Given) -> Iterator[Server]:
    """Raises InputError."""
    env, (name, _) = {**container.env, **given.env}, _name_and_tag(container.image)
    words = [*container.entrypoint, *container.args]
    starts = list(_starts(container, words, env))
    is_default = not container.entrypoint and script_of(words) is None
    if is_default and not starts and not _names_a_program(words):
        around = _surroundings(container, env)
        own = [each for each in packaged_engines() if each[1].is_own_image(name)]
        # An image that was built on the engine's has any name, so only the flags show the engine.
        flags = {word.partition("=")[0].replace("_", "-") for word in words if name}
        built = [each for each in packaged_engines() if flags & each[1].own_flags]
        starts = [_Start(*each, words, around) for each in own or built[:1]]
    for start in starts:
        yield _server(container, start, given)


def why_no_server(container: Container) -> str | None:
    """For a container that may be a server, though none was found in it."""
    words = [*container.entrypoint, *container.args]
    if missing := unresolved_in(container.image):
        return f"{container.where}: the image is {missing}. {_advice_on(missing)}"
    if any(each.is_own_image(_name_and_tag(container.image)[0]) for _, each in packaged_engines()):
        script = re.search(r"\S+\.(sh|py)\b", " ".join(words))
        if not script and _OTHER_WORK.search(" ".join(words)):
            return None
        program = script[0] if script else "its command"
        return (
            f"{container.where}: it runs {program}, which does not show the server's arguments. "
            "Give the server's command line in place of the file."
        )
    return None


def packaged_engines() -> list[tuple[Engine, Packaging]]:
    return [(each, each.packaging) for each in all_engines() if each.packaging]


def _names_a_program(words: Sequence[str]) -> bool:
    return bool(words) and bool(re.fullmatch(r".*\.(sh|py)|(.*/)?(ba)?sh|sleep|python3?", words[0]))


def _name_and_tag(image: str) -> tuple[str, str]:
    parts = re.fullmatch(r"((?:[^/]*/)*[^:/]*):?(.*)", image.partition("@")[0], re.S)
    return (parts[1], parts[2]) if parts else (image, "")


def _starts(
    container: Container, words: Sequence[str], env: Mapping[str, str], depth: int = 0
) -> Iterator[_Start]:
    script = script_of(words)
    mounted = (container.find(word) for word in words[:2] if word.endswith(".sh"))
    if script is None and (source := next(filter(None, mounted), None)):
        script = source if isinstance(source, str) else read_text(source), {}
    if script and depth < _MOST_NESTED_SCRIPTS:
        for command, own in commands_in(script[0], {**env, **script[1]}):
            yield from _starts(container, command, own, depth + 1)
        return
    if words[:1] == ["env"] or words[:2] == ["exec", "env"]:
        env = {**env, **dict(word.split("=", 1) for word in words if re.match(r"\w+=", word))}
    around = _surroundings(container, env)
    for engine, packaging in packaged_engines():
        if (args := packaging.server_arguments(words, around)) is not None:
            yield _Start(engine, packaging, args, around)


def _surroundings(container: Container, env: Mapping[str, str]) -> Surroundings:
    def read_yaml(path: str) -> Document:
        source = container.find(path) or local_path(str(container.folder / Path(path).name))
        if source is None:
            raise InputError(
                f"The config file {path} cannot be found. Put it beside the deployment, or its "
                "ConfigMap into the same file."
            )
        text = source if isinstance(source, str) else read_text(source)
        return next(iter(read_documents(text, path)), {})

    listed = (env.get(name, "") for name in _VISIBLE_DEVICES)
    counts = [each.count(",") + 1 for each in listed if re.fullmatch(r"\d+(, ?\d+)*", each)]
    limit = min([*counts, *filter(None, [container.gpu_limit])], default=None)
    return Surroundings(env, limit, read_yaml)


def _server(container: Container, start: _Start, given: Given) -> Server:
    engine, packaging, around = start.engine, start.packaging, start.around
    added = engine.parse_command(given.flags)
    words, warnings = _split_spaced_flags(start.args)
    line = engine.parse_command(_resolved(packaging.with_implied(words, around), start, added))
    env = {name: value for name, value in around.env.items() if packaging.reads(name)}
    for name, value in env.items():
        if missing := unresolved_in(value):
            raise InputError(f"The variable {name} cannot be resolved. {_advice_on(missing)}")
    line = CommandLine(
        added.model or _model(line.model, replace(container, env=around.env)),
        line.settings | added.settings,
        env,
        [*line.extra_args, *added.extra_args],
    )
    name, tag = _name_and_tag(container.image)
    version = given.version or packaging.release_in(name, tag)
    warnings += container.warnings
    if not version and (missing := unresolved_in(container.image)):
        raise InputError(
            f"The image has {missing}. {_advice_on(missing)} Or give --engine-version."
        )
    if container.image and not version:
        warnings.append(
            f"The image {container.image} does not show which {engine.title} it has, so the "
            "newest is assumed. Give --engine-version."
        )
    if packaging.takes_every_gpu and "tensor_parallel_size" not in line.settings:
        warnings.append(
            f"One GPU is assumed, but {engine.title} takes all that it sees. For more, give "
            "--tensor-parallel-size."
        )
    spans_hosts = container.spans_hosts or packaging.spans_hosts(line)
    image = container.image if packaging.is_own_image(name) else None
    limit = None if spans_hosts else around.gpu_limit
    return Server(
        container.where,
        engine.name,
        version,
        image,
        line,
        limit,
        container.gpus,
        warnings,
        list(added.settings),
    )


def _split_spaced_flags(args: Sequence[str]) -> tuple[list[str], list[str]]:
    """Also returns a warning, if a flag has a space that the server would not take."""
    words, warnings = list[str](), []
    for word in args:
        spaced = re.fullmatch(r"\s*(--[\w-]+)\s+(.*)|\s+(-.*)", word, re.S)
        if spaced:
            warnings = [
                "A flag has a space in it, from a backslash in a folded YAML value or from a value "
                "in the same list item. It was read as meant, but the server may refuse it."
            ]
        words += split(word) if spaced else [word]
    return words, warnings


def _resolved(args: Sequence[str], start: _Start, added: CommandLine) -> list[str]:
    """Leave out an unknown value that does not matter, or that the user has replaced."""
    kept: list[str] = []
    for word in args:
        if not (missing := unresolved_in(word)):
            kept.append(word)
            continue
        is_joined = word.startswith("-")
        flag = word.partition("=")[0] if is_joined else "".join(kept[-1:])
        if not is_joined and _is_switch(flag, start.engine):
            flag = missing  # it is no value of that flag, and may hold any others
        name = flag.lstrip("-").replace("-", "_")
        is_model = name in ("", "model", "model_id")
        is_replaced = added.model if is_model else name in added.settings
        if not (is_replaced or (flag.startswith("-") and start.packaging.is_harmless(flag))):
            what = "The model" if is_model else flag if flag.startswith("-") else "An argument"
            raise InputError(
                f"{what} is {missing}, which cannot be resolved. {_advice_on(missing)}"
            )
        kept = kept if is_joined else kept[:-1]
    return kept


def _is_switch(flag: str, engine: Engine) -> bool:
    """A switch needs no value, and the engine takes a word after it for the model."""
    with suppress(InputError):
        alone, followed = map(engine.parse_command, ([flag], [flag, "word"]))
        return not alone.model and followed.model == "word"
    return False


def _advice_on(missing: str) -> str:
    if missing.startswith("{{"):
        return "Render the template first, as in: helm template CHART | kvscope estimate -"
    if name := re.fullmatch(r"\$[({]?(\w+)(?::?\?.*)?[)}]?", missing):
        return f"Give it with --env {name[1]}=VALUE."
    return "kvscope runs no command. Give the flag and its value after the file."


def _model(model: str | None, container: Container) -> str:
    storage = container.env.get("STORAGE_URI", "")
    if model and model.rstrip("/") == MODEL_MOUNT and storage.startswith("hf://"):
        return storage.removeprefix("hf://").partition(":")[0]
    if model is None:
        raise InputError("It names no model. Add --model with the model's Hub id or folder.")
    if not model.startswith(("/", ".", "~")) and "://" not in model:
        return model
    if isinstance(found := container.find(model), Path):
        return str(found)
    if (hub_id := hub_id_of(model)) != model:
        return hub_id
    raise InputError(
        f"The model is at {storage or model}, which this machine does not have. Add --model with "
        "its Hub id, or with a folder that has its config.json."
    )

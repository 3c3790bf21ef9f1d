"""Reads the servers in command lines, files and folders. Nothing in them is run."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from profiler.core.errors import InputError
from profiler.core.files import STDIN
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.deployments import docker, is_source, kubernetes
from profiler.deployments.containers import (
    Container,
    Given,
    Server,
    packaged_engines,
    servers_in,
    why_no_server,
)
from profiler.deployments.files import read_documents, read_text
from profiler.deployments.shell import commands_in
from profiler.engines.base.packaging import CONFIG, Document
from profiler.engines.registry import get_engine

_Found = Server | InputError
_CONTINUATION = re.compile(r"\s[`^][ \t]*\r?\n|\s\\ ")
"""Of PowerShell and cmd, and a backslash whose line break was lost in pasting."""
_MAY_DEPLOY = re.compile(r"\b(containers|services|modelSpec|predictor|ConfigMap)\b")
_WRONG_SHAPE = "a list, a mapping and a single value are mixed up, or a template is not rendered"


def read_servers(words: Sequence[str], given: Given) -> list[_Found]:
    """`words` are files and folders or one command line, and then flags that win over theirs.

    A server that cannot be read is an error in the list, so that it hides none of the others.
    """
    paths = [Path(word).expanduser() for word in takewhile(is_source, words)]
    if not paths:
        return _in_line(words, given) or [_nothing_in("The command")]
    given, found = given._replace(flags=words[len(paths) :]), list[_Found]()
    found += _in_files([path for path in paths if not path.is_dir()], given, are_named=True)
    for folder in filter(Path.is_dir, paths):
        found += _in_folder(folder, given)
    return found or [_nothing_in(", ".join(map(str, paths)))]


def _in_line(words: Sequence[str], given: Given) -> list[_Found]:
    is_quoted = " " in words[0].strip()
    line, flags = (words[0], words[1:]) if is_quoted else (shlex.join(words), ())
    given = given._replace(flags=flags)
    containers = list(_in_script(_CONTINUATION.sub(" ", line), given, "the command", Path()))
    found, packaging = _servers(containers, given), get_engine(DEFAULT_ENGINE).packaging
    if found or any(each.image for each in containers) or is_quoted or packaging is None:
        return found
    # As everywhere, a model and its flags need no program before them.
    command = [*packaging.program, *words]
    return _servers([Container("the command", entrypoint=command)], given)


def _nothing_in(name: str) -> InputError:
    titles = " or ".join(engine.title for engine, _ in packaged_engines())
    return InputError(
        f"{name} starts no {titles} server. Give a `docker run` line, a Compose file, Kubernetes "
        "manifests, production-stack's Helm values or a config file of the engine."
    )


def _in_folder(folder: Path, given: Given) -> Iterator[_Found]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "Chart.yaml" in names and "templates" in folders:
            folders.remove("templates")
            yield InputError(
                f"{parent} is a Helm chart. Render it first, as in: helm template {parent} | "
                "kvscope estimate -"
            )
        paths = [Path(parent, name) for name in sorted(names) if name.endswith((".yaml", ".yml"))]
        yield from _in_files(paths, given, are_named=False)


def _in_files(paths: Sequence[Path], given: Given, are_named: bool) -> Iterator[_Found]:
    """A ConfigMap may be in any of them. A file that the user did not name may be of any kind."""
    read: dict[Path, list[Document]] = {}
    for path in paths:
        text = None
        try:
            text = read_text(path)
            if path.suffix.lower() == ".sh" or re.match(r"#!.*sh\b", text):
                yield from _servers(list(_in_script(text, given, str(path), path.parent)), given)
            else:
                read[path] = kubernetes.manifests_in(read_documents(text, _name(path)))
        except InputError as error:
            if are_named or text is None or _MAY_DEPLOY.search(text):
                yield error
    everything = [each for documents in read.values() for each in documents]
    for path, documents in read.items():
        # In a folder, a config file is read through the deployment that names it.
        yield from _in_documents(documents, [*documents, *everything], path, given, are_named)


def _name(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def _in_script(script: str, given: Given, where: str, folder: Path) -> Iterator[Container]:
    for words, env in commands_in(script, given.env):
        in_docker = docker.container_of_line(words, env, where, folder)
        yield in_docker or Container(where, entrypoint=words, env=env, folder=folder)


def _in_documents(
    documents: Sequence[Document],
    others: Sequence[Document],
    path: Path,
    given: Given,
    reads_configs: bool,
) -> list[_Found]:
    name, containers = _name(path), list[Container]()
    packagings = [packaging for _, packaging in packaged_engines()]
    try:
        for document in documents:
            if _is_compose(document):
                containers += docker.compose_containers(document, given.env, name, path.parent)
                continue
            pods = [pod for each in packagings for pod in each.pods_in(document, others)]
            for manifest in (
                e for e in pods or [document] if reads_configs or e.get("kind") != CONFIG
            ):
                containers += kubernetes.containers_of(
                    manifest, others, given.env, name, path.parent
                )
    except InputError as error:
        return [InputError(f"{name}: {error}")]
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        lack = f"the key {error} is missing" if isinstance(error, KeyError) else _WRONG_SHAPE
        return [InputError(f"{name}: {lack}. Check it with the tool that deploys it.")]
    return _servers(containers, given)


def _is_compose(document: Document) -> bool:
    """The values of a Helm chart may have `services` too."""
    services = document.get("services")
    is_mapping = isinstance(services, dict) and "kind" not in document
    return is_mapping and all(isinstance(e, dict | None) for e in document["services"].values())


def _servers(containers: Sequence[Container], given: Given) -> list[_Found]:
    found: list[_Found] = []
    unread = []
    for container in containers:
        try:
            servers = list(servers_in(container, given))
        except InputError as error:
            found.append(InputError(f"{container.where}: {error}"))
            continue
        found += servers
        if not servers and (why := why_no_server(container)):
            unread.append((container, why))
    # Beside a server, such a container is more likely a helper. On several hosts, it is a worker.
    notes = [f"Not checked: {why}" for container, why in unread if not container.spans_hosts]
    if found and isinstance(first := found[0], Server):
        found[0] = first._replace(warnings=[*first.warnings, *notes])
    return found or [InputError(why) for _, why in unread]

"""Reads the servers in command lines, files and folders. Nothing in them is run."""

import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from profiler.core.errors import InputError
from profiler.deployments import docker, is_source, kubernetes
from profiler.deployments.containers import Container, Given, Server, servers_in, why_no_server
from profiler.deployments.files import STDIN, read_documents, read_text
from profiler.deployments.shell import commands_in
from profiler.engines.base.packaging import CONFIG, Document
from profiler.engines.registry import all_engines

_Found = Server | InputError
_WRONG_SHAPE = "a list, a mapping and a single value are mixed up, or a template is not rendered"


def read_servers(words: Sequence[str], given: Given) -> list[_Found]:
    """`words` are files and folders or one command line, and then flags that win over theirs.

    A server that cannot be read is an error in the list, so that it hides none of the others.
    """
    paths = [Path(word).expanduser() for word in takewhile(is_source, words)]
    if not paths:
        is_quoted = " " in words[0].strip()
        line, flags = (words[0], words[1:]) if is_quoted else (shlex.join(words), ())
        containers = list(_in_script(line, given, "the command", Path()))
        return _servers(containers, given._replace(flags=flags)) or [_nothing_in("The command")]
    given, found = given._replace(flags=words[len(paths) :]), list[_Found]()
    for path in paths:
        found += _in_folder(path, given) if path.is_dir() else _in_file(path, given)
    return found or [_nothing_in(", ".join(map(str, paths)))]


def _nothing_in(name: str) -> InputError:
    titles = " or ".join(each.title for each in all_engines() if each.packaging)
    return InputError(
        f"{name} starts no {titles} server. Give a `docker run` line, a Compose file, Kubernetes "
        "manifests, production-stack's Helm values or a config file of the engine."
    )


def _in_folder(folder: Path, given: Given) -> Iterator[_Found]:
    """A ConfigMap may be in another file of the same folder."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if "Chart.yaml" in names and "templates" in folders:
            folders.remove("templates")
            yield InputError(
                f"{parent} is a Helm chart. Render it first, as in: helm template {parent} | "
                "kvscope estimate -"
            )
        read: dict[Path, list[Document]] = {}
        for path in (Path(parent, n) for n in sorted(names) if n.endswith((".yaml", ".yml"))):
            try:
                read[path] = kubernetes.manifests_in(read_documents(read_text(path), str(path)))
            except InputError as error:
                yield error
        everything = [each for documents in read.values() for each in documents]
        for path, documents in read.items():
            # A config file is read through the deployment that names it.
            yield from _in_documents(documents, everything, path, given, reads_configs=False)


def _in_file(path: Path, given: Given) -> list[_Found]:
    try:
        text = read_text(path)
        if path.suffix == ".sh":
            return _servers(list(_in_script(text, given, str(path), path.parent)), given)
        documents = kubernetes.manifests_in(read_documents(text, _name(path)))
    except InputError as error:
        return [error]
    return _in_documents(documents, documents, path, given)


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
    reads_configs: bool = True,
) -> list[_Found]:
    name, containers = _name(path), list[Container]()
    packagings = [each.packaging for each in all_engines() if each.packaging]
    try:
        for document in documents:
            if "services" in document and "kind" not in document:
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
    except (AttributeError, LookupError, TypeError) as error:
        lack = f"the key {error} is missing" if isinstance(error, KeyError) else _WRONG_SHAPE
        return [InputError(f"{name}: {lack}. Check it with the tool that deploys it.")]
    return _servers(containers, given)


def _servers(containers: Sequence[Container], given: Given) -> list[_Found]:
    found: list[_Found] = []
    for container in containers:
        try:
            found += servers_in(container, given)
        except InputError as error:
            found.append(InputError(f"{container.where}: {error}"))
    return found or [InputError(why) for why in map(why_no_server, containers) if why]

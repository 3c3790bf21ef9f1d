"""Reads a deployment's files. No message quotes a value, since any line may hold a secret."""

import re
import warnings
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from profiler.core.errors import InputError
from profiler.core.files import decode_text, read_file_or_stdin
from profiler.engines.base.packaging import Document

_TEMPLATE = re.compile(r"\{\{.{0,100}?\}\}")


class _Constructor(SafeConstructor):
    """Reads a value with an unknown tag, such as Compose's !override, as if it had none."""

    def untagged(self, node: Node) -> object:
        if isinstance(node, MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, SequenceNode):
            return self.construct_sequence(node, deep=True)
        return None if node.tag == "!reset" else node.value


_Constructor.add_constructor(None, _Constructor.untagged)


def read_text(path: Path) -> str:
    try:
        content = read_file_or_stdin(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    return decode_text(content)[0]


def read_documents(text: str, name: str) -> list[Document]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.allow_duplicate_keys = True
    yaml.version = (1, 1)  # as in Kubernetes and vLLM, where `yes` is true
    try:
        with warnings.catch_warnings(action="ignore"):
            return [each for each in yaml.load_all(text) if isinstance(each, dict)]
    except (YAMLError, TypeError, ValueError, RecursionError) as error:
        if template := _TEMPLATE.search(text):
            line = text.count("\n", 0, template.start()) + 1
            raise InputError(
                f"{name}:{line}: {template[0]} is a template that has not been rendered. Render "
                "it first, as in: helm template CHART | kvscope estimate -"
            ) from error
        mark = error.problem_mark if isinstance(error, MarkedYAMLError) else None
        place = f"{name}:{mark.line + 1}" if mark else name
        raise InputError(
            f"{place}: this is not valid YAML. Check the indentation, the quotes and for tabs."
        ) from error


def as_text(value: object) -> str:
    """YAML makes a number or a switch of a word that has no quotes."""
    if isinstance(value, dict | list):
        raise TypeError("expected one value")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)

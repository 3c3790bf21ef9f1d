"""Patches a module as soon as it has been imported, before another can take a name from it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]
_PATCHES: dict[str, Patch] = {}


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def after_import(*names: str) -> Callable[[Patch], Patch]:
    """`a.b.*` stands for every module of that package. A release may lack a module."""

    def register(patch: Patch) -> Patch:
        if too_late := sys.modules.keys() & names:
            raise RuntimeError(f"{too_late.pop()} was imported before its patch was registered.")
        _PATCHES.update(dict.fromkeys(names, patch))
        return patch

    return register


class _PatchingFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        patch = _PATCHES.get(name) or _PATCHES.get(".".join(name.split(".")[:2]) + ".*")
        spec = PathFinder.find_spec(name, path) if patch else None
        if not (patch and spec and spec.origin):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            patch(module)

        loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchingFinder())

"""Finds TGI's launcher. kvscope cannot install one."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Backend, Check, Machine
from profiler.core.spec import EngineSpec
from profiler.engines.base.install import (
    QUERY_TIMEOUT_S,
    ImageLayout,
    Installer,
    Program,
    require_program,
)
from profiler.engines.tgi.releases import release_behind

_LAUNCHER = "text-generation-launcher"
_FIRST_IMAGE_WITH_3_11 = Version("2.3.0")
_FIRST_IMAGE_WITHOUT_CONDA = Version("3.1.1")
_USE_AN_IMAGE = "set engine.image to ghcr.io/huggingface/text-generation-inference:3.3.5"


class TgiInstaller(Installer):
    # The entry point prepares the loader and the Python environment, and then starts the launcher.
    image_layout: ImageLayout = ImageLayout(
        ("/tgi-entrypoint.sh",),
        entry_point_folder="/usr/src",
        python="/usr/src/.venv/bin/python",
        needs_root=True,  # that Python is a link into root's home folder
    )

    def image_layout_of(self, version: str | None) -> ImageLayout:
        if version is None or Version(version) >= _FIRST_IMAGE_WITHOUT_CONDA:
            return self.image_layout
        python = "/opt/conda/bin/python" if Version(version) >= _FIRST_IMAGE_WITH_3_11 else None
        return replace(self.image_layout, python=python, needs_root=False)

    def locate(self, spec: EngineSpec, backend: Backend) -> Program:
        if spec.command is not None:
            require_program(spec.command, _USE_AN_IMAGE)
        elif not shutil.which(_LAUNCHER):
            raise MachineError(
                f"{_LAUNCHER} is not on PATH, and kvscope cannot install TGI. "
                f"Name your own build in engine.command, or {_USE_AN_IMAGE}"
            )
        command = spec.command or (_LAUNCHER,)
        reported = _reported_version(command[0]) if Path(command[0]).name == _LAUNCHER else None
        version = release_behind(reported, spec.version)
        if spec.version not in (None, version):
            raise InputError(
                f"{command[0]} is TGI {version}, and the scenario asks for {spec.version}. "
                "Leave the version out, or set engine.image to that release's image."
            )
        if reported:
            return Program(command, version)
        newest = "the newest release. For an older one, give engine.version"
        assumed = f"{version}, as asked" if version else newest
        note = f"Cannot tell which TGI {command[0]} is; assuming {assumed}."
        return Program(command, version, (note,))

    def checks(self, machine: Machine, can_run_images: bool) -> Iterator[Check]:
        if launcher := shutil.which(_LAUNCHER):
            version = _reported_version(launcher) or "unknown version"
            yield Check("TGI", "ok", f"{version} at {launcher}")
        elif can_run_images:
            yield Check("TGI", "ok", "it can run in its container image (engine.image)")
        else:
            yield Check(
                "TGI",
                "warning",
                f"no {_LAUNCHER}, and no Docker or Apptainer to run an image",
                f"To measure TGI, install either runtime and {_USE_AN_IMAGE}",
            )


def _reported_version(launcher: str) -> str | None:
    try:
        answer = subprocess.check_output(
            [launcher, "--version"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=QUERY_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"\d+\.\d+\.\d+(-dev\d+)?", answer)
    return found[0].decode() if found else None

"""An install's lock, log, child processes and calls to uv. No child outlives the install."""

import fcntl
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from uv import find_uv_bin

from profiler.capture.package_index import IndexSettings, download, find_release
from profiler.core.errors import MachineError
from profiler.core.requirement import without_credentials
from profiler.core.units import format_bytes, parse_bytes
from profiler.engines.base.install import Command, Environment, Source

Progress = Callable[[str], None]

# Leads the children's process group and kills it when its input closes, which happens however
# kvscope ends. It shares the lock, so the next install cannot begin while a child still writes.
_WATCHDOG = ("/bin/sh", "-c", "read _; kill -KILL 0")
# These would point the new environment's Python at the packages of another.
_PROGRESS_S = 15
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV")
_QUOTED_LOG_LINES = 8
# A release's last dependencies are sometimes published hours after it.
_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class UvInstallContext:
    """The `InstallContext` of an install that holds the environment's lock."""

    environment: Environment
    progress: Progress
    log: IO[str]
    process_group: int

    @cached_property
    def _settings(self) -> IndexSettings:
        return IndexSettings.read()

    @property
    def uses_default_index(self) -> bool:
        return not (self._settings.merged.index or self._settings.merged.no_index)

    def announce(self, message: str) -> None:
        self.record(message)
        self.progress(message)

    def record(self, message: str) -> None:
        print(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {message}", file=self.log, flush=True)

    def start(
        self, command: Command, variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        self.record(f"$ {shlex.join(map(str, command))}")
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            cwd=self.environment.scratch,
            env={**inherited, **(variables or {})},
            process_group=self.process_group,
        )

    def succeeds(self, command: Command, variables: Mapping[str, str] | None = None) -> bool:
        return self.start(command, variables).wait() == 0

    def failure(self, cause: str, next_step: str, commands: int = 1) -> MachineError:
        lines = self.environment.log.read_text(errors="replace").splitlines()
        starts = [n for n, line in enumerate(lines) if "] $ " in line[:25]][-commands:]
        output = [lines[n] for n in range(min(starts, default=0), len(lines)) if n not in starts]
        last = map(without_credentials, output[-_QUOTED_LOG_LINES:])
        quoted = "".join(f"\n  {line[:300]}" for line in last)
        return MachineError(f"{cause}. {next_step}{quoted}")

    def release_date(self, package: str) -> datetime | None:
        files = find_release(package, self.environment.version, self._settings.merged)
        return min((file.uploaded for file in files if file.uploaded), default=None)

    def download_source(self, package: str, target: Path) -> None:
        sources = self._settings.merged
        files = find_release(package, self.environment.version, sources)
        release = next((file for file in files if file.name.endswith(".tar.gz")), None)
        if release is None:
            raise MachineError(
                f"The package index has only wheels of {self.environment.title}, and this "
                "build needs its source release. Use an index that has it."
            )
        self.announce(f"Downloading {release.name}")
        download(release, target, sources)

    def create_environment(self) -> None:
        environment = self.environment
        options = ["--relocatable", "--no-project", "--python", environment.base_python]
        if not self._uv("venv", *options, environment.venv):
            raise self.failure(
                f"Cannot make a Python {environment.python_version} environment "
                f"for {environment.title}",
                f"Install Python {environment.python_version} and put it on PATH.",
            )

    def try_install(self, *arguments: str | Path) -> bool:
        offline = ["--no-index"] if self._settings.merged.no_index else []
        python = self.environment.python
        return self._uv("pip", "install", "--python", python, *offline, *arguments)

    def install(self, *arguments: str | Path) -> None:
        if not self.try_install(*arguments):
            raise self.failure(
                f"uv could not install the packages of {self.environment.title}",
                "Check the network, the free disk space and pip's or uv's index settings, "
                "then try again.",
            )

    def install_as_of(self, released: datetime | None, *arguments: str | Path) -> None:
        if released is None:
            self.announce("The index gives no release date; taking the newest packages")
            self.install(*arguments)
            return
        dated = ("--exclude-newer", f"{released + _GRACE:%Y-%m-%dT%H:%M:%SZ}", *arguments)
        # The date is dropped only if resolving fails. A failed download must not change what
        # ends up in the environment.
        if self.try_install("--dry-run", *dated) or not self.try_install("--dry-run", *arguments):
            self.install(*dated)
        else:
            self.announce("The index lacks the packages of that day; taking the newest")
            self.install(*arguments)

    def install_source(self, source: Source, package: str, *others: str) -> None:
        install = source.install
        if install.location and "://" not in install.location:
            install = replace(install, location=Path(install.location).as_uri())
        # In a private file, a password stays out of `ps` and the log.
        with NamedTemporaryFile("w", suffix=".txt") as file:
            print(install.requirement, file=file, flush=True)
            # uv's cache may hold an earlier file of the same name.
            self.install("--reinstall-package", package, "-r", file.name, *others)

    def _uv(self, *arguments: str | Path) -> bool:
        command = [find_uv_bin(), "--color", "never", *arguments]
        source = self.environment.source
        options = source.install.options if source else ()
        begins_at = self.environment.log.stat().st_size
        process = self.start(command, self._settings.variables_with(options))
        while True:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_PROGRESS_S) == 0
            output = self.environment.log.read_bytes()[begins_at:].decode(errors="replace")
            if progress := download_progress(output):
                self.progress(progress)


def download_progress(uv_output: str) -> str | None:
    """uv names each large package, with its size, when its download begins and when it ends."""
    begun = re.findall(r"^Downloading (\S+) \(([\d.]+[KMG]iB)\)", uv_output, re.M)
    ended = set(re.findall(r"^ Download(?:ed|ing) (\S+)$", uv_output, re.M))
    sizes = {name: parse_bytes(size) for name, size in begun}
    done = sum(size for name, size in sizes.items() if name in ended)
    total = sum(sizes.values())
    return f"Downloaded {format_bytes(done)} of at least {format_bytes(total)}" if total else None


@contextmanager
def open_install_context(
    environment: Environment, progress: Progress
) -> Iterator[UvInstallContext]:
    environment.folder.mkdir(parents=True, exist_ok=True)
    with (environment.folder / "lock").open("a") as lock:
        _wait_for(lock, f"Waiting for another kvscope to install {environment.title}", progress)
        with (
            environment.log.open("a") as log,
            subprocess.Popen(
                _WATCHDOG, stdin=subprocess.PIPE, process_group=0, pass_fds=[lock.fileno()]
            ) as watchdog,
        ):
            yield UvInstallContext(environment, progress, log, watchdog.pid)


def _wait_for(lock: IO[str], message: str, progress: Progress) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        progress(message)
        fcntl.flock(lock, fcntl.LOCK_EX)

"""One start in a Docker or Apptainer container, and what it shares with the host.

Each shared folder has the same path inside the container as outside.
"""

import os
import secrets
import stat
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from profiler.capture.image import Image
from profiler.core.errors import MachineError
from profiler.core.machine import Device

_SHARED_MEMORY = "16g"
"""A limit, not a reservation. Docker's default of 64 MB is too little for NCCL."""
_NETWORK = "kvscope"
"""On Docker's default network, every other container could reach a server's unguarded routes."""
_INSPECT_TIMEOUT_S = 10
_COMMAND_TIMEOUT_S = 60

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_PASSED_ON = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *_PROXIES,
    *map(str.lower, _PROXIES),
)
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
"""Older images read only the second, and set it themselves."""


@dataclass
class Container(ABC):
    image: Image
    devices: Sequence[Device]
    read_only: Sequence[Path]
    writable: Sequence[Path]
    scratch: Path | None
    """The server may write there, and nothing of it is kept."""
    listen_host: ClassVar[str]

    @abstractmethod
    def command(
        self, inner: Sequence[str], env: Mapping[str, str], port: int | None = None
    ) -> tuple[str, ...]:
        """The values of `env` go in `client_environment`, since any user can read a command."""

    @abstractmethod
    def client_environment(self, env: Mapping[str, str]) -> dict[str, str]: ...

    @property
    def removal(self) -> tuple[str, ...]:
        """The command that ends the container, if ending our own processes does not."""
        return ()

    def root_pid(self, keeper_pid: int, last_args: Sequence[str]) -> int | None:
        return keeper_pid

    def prepare(self) -> None:
        """Neither runtime mounts a folder that does not exist."""
        for folder in self.writable:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise MachineError(
                    f"Cannot make {folder} for the container: {error.strerror}. "
                    "Set HF_HOME or KVSCOPE_CACHE_DIR to a folder that you can write to."
                ) from error

    def return_files(self) -> None:
        """Once it has ended, make what it wrote the user's own."""
        return

    def _mounts(self, *more_writable: Path) -> Iterator[str]:
        modes = dict.fromkeys(self.read_only, ",readonly")
        modes |= dict.fromkeys((*self.writable, *more_writable), "")
        for path, mode in sorted(modes.items()):  # a folder comes before those inside it
            yield "--mount"
            yield f"type=bind,{_csv(f'source={path}')},{_csv(f'destination={path}')}{mode}"


@dataclass
class Docker(Container):
    """The daemon starts the container, so it is not among the keeper's processes."""

    listen_host = "0.0.0.0"  # of the container's own network; the host publishes it on loopback
    name: str = field(default_factory=lambda: f"kvscope-{secrets.token_hex(6)}")
    _init_pid: int = 0

    def prepare(self) -> None:
        super().prepare()
        inspect = ("network", "inspect", _NETWORK)
        if self._error_of(*inspect) is None:
            return
        isolated = ("--opt", "com.docker.network.bridge.enable_icc=false")
        error = self._error_of("network", "create", *isolated, _NETWORK)
        if error is not None and self._error_of(*inspect) is not None:  # another run may make it
            raise MachineError(
                f"Cannot create the Docker network {_NETWORK}, which keeps other containers from "
                f"the server: {error}. Create it yourself with `docker network create {_NETWORK}`."
            )

    def _error_of(self, *arguments: str) -> str | None:
        try:
            done = subprocess.run(
                (self.image.program, *arguments),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_COMMAND_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        return " ".join(done.stderr.split()).rstrip(".") if done.returncode else None

    def command(
        self, inner: Sequence[str], env: Mapping[str, str], port: int | None = None
    ) -> tuple[str, ...]:
        # With an init, SIGTERM reaches the server, and all its processes have one ancestor.
        options = ["--name", self.name, "--init", "--shm-size", _SHARED_MEMORY]
        options += ["--network", _NETWORK]
        if self.devices:
            options += ["--gpus", _csv("device=" + ",".join(each.uuid for each in self.devices))]
        if port:
            options += ["--publish", f"127.0.0.1:{port}:{port}"]
        if self.scratch:  # a volume, since we could not delete files that root wrote to the host
            options += ["--mount", f"type=volume,{_csv(f'destination={self.scratch}')}"]
        options += self._mounts()
        for name in sorted(env):
            options += ["--env", f"{name}={env[name]}" if _affects_docker_client(name) else name]
        if not self.image.entry_point_folder:
            options += ["--entrypoint", inner[0]]
            inner = inner[1:]
        return (self.image.program, "run", *options, self.image.name, *inner)

    def client_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return os.environ | {name: env[name] for name in env if not _affects_docker_client(name)}

    @property
    def removal(self) -> tuple[str, ...]:
        return self.image.program, "rm", "--force", "--volumes", self.name

    def return_files(self) -> None:
        """It runs as root, which some images need. What fails here, the next start tries again."""
        user = os.getuid()
        paths = {str(path) for folder in self.writable for path in _roots_files(folder, user)}
        if not paths:
            return
        options = ("--rm", "--network", "none", *self._mounts(), "--entrypoint", "chown")
        chown = (
            "--recursive",
            "--no-dereference",
            "--from=0",
            f"{user}:{os.getgid()}",
            *sorted(paths),
        )
        self._error_of("run", *options, self.image.name, *chown)

    def root_pid(self, keeper_pid: int, last_args: Sequence[str]) -> int | None:
        query = (self.image.program, "container", "inspect", "--format", "{{.State.Pid}}")
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            self._init_pid = self._init_pid or int(
                subprocess.check_output(
                    (*query, self.name), stderr=subprocess.DEVNULL, timeout=_INSPECT_TIMEOUT_S
                )
            )
            # A daemon in a virtual machine, or outside our own container, has other process ids.
            words = Path(f"/proc/{self._init_pid}/cmdline").read_text().split("\0")[:-1]
            if words[-len(last_args) :] == list(last_args):
                return self._init_pid
        return None


class Apptainer(Container):
    """It has no daemon: the container is our descendant, and shares the host's network."""

    listen_host = "127.0.0.1"

    def command(
        self, inner: Sequence[str], env: Mapping[str, str], port: int | None = None
    ) -> tuple[str, ...]:
        folder = self.image.entry_point_folder
        return (
            self.image.program,
            *(("run", "--pwd", folder) if folder else ("exec",)),  # it ignores an image's WORKDIR
            "--cleanenv",
            "--no-eval",
            *(("--nv",) if self.devices else ()),
            *self._mounts(*filter(None, [self.scratch])),
            str(self.image.file),
            *inner,
        )

    def client_environment(self, env: Mapping[str, str]) -> dict[str, str]:
        prefixes = ("APPTAINERENV_", "SINGULARITYENV_")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(prefixes)}
        # The home folder is mounted, and its Python packages would hide the image's.
        inner = {"PYTHONNOUSERSITE": "1", **env}
        return inherited | {prefixes[0] + name: value for name, value in inner.items()}


CONTAINERS: dict[str, type[Docker | Apptainer]] = {"docker": Docker, "apptainer": Apptainer}


def _roots_files(folder: Path, user: int) -> Iterator[Path]:
    """The topmost of root's files in the user's own folders. Rootless Docker leaves none."""
    with suppress(OSError):
        if user == 0 or folder.stat().st_uid != user:
            return
        for path in folder.iterdir():
            with suppress(OSError):  # another run may have removed it
                status = path.lstat()
                if status.st_uid == 0:
                    yield path
                elif stat.S_ISDIR(status.st_mode):
                    yield from _roots_files(path, user)


def _affects_docker_client(name: str) -> bool:
    return name in ("PATH", "HOME") or name.startswith(("DOCKER_", "LD_", "XDG_"))


def _csv(text: str) -> str:
    """Both programs read these options as a row of CSV."""
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text


def hub_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that let a container use the Hub as the host would, with the host's cache."""
    default_home = Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = Path(env.get("HF_HOME") or default_home).expanduser().absolute()
    cache = Path(next(filter(None, map(env.get, _CACHE_VARIABLES)), home / "hub"))
    return {
        **{name: env[name] for name in _PASSED_ON if name in env},
        **dict.fromkeys(_CACHE_VARIABLES, str(cache.expanduser().absolute())),
        "HF_HOME": str(home),
    }


def hub_folders(env: Mapping[str, str]) -> tuple[Path, Path]:
    """The folder that has the stored token, and the cache, which may be a link out of it."""
    variables = hub_variables(env)
    return Path(variables["HF_HOME"]), Path(variables["HF_HUB_CACHE"])


def model_folders(model: Path) -> list[Path]:
    """A model's folder, and those that its links lead to, as in a snapshot of the Hub's cache."""
    folders = [model if model.is_dir() else model.parent]
    with suppress(OSError):
        files = model.iterdir() if model.is_dir() else [model]
        folders += sorted(f.resolve().parent for f in files if f.is_symlink() and f.exists())
    return list(dict.fromkeys(folders))

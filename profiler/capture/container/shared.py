"""What a container shares with the host. Each folder has the same path inside as outside."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_PASSED_ON = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
    *_PROXIES,
    *map(str.lower, _PROXIES),
)
_CACHE_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
"""TGI 2.2 knows only the second, and its image sets it."""


def hub_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Those that let a container use the Hub as the host would, with the host's cache."""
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

"""Finds a model's config: in a folder, among the built-in models, or on the Hugging Face Hub.

Weights are never downloaded. The Hub's client is slow to import, so it is imported only when used.
"""

import json
import os
import re
import tomllib
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from profiler.core.errors import InputError, KvscopeError, MachineError

Config = dict[str, Any]

_LARGEST_CONFIG_BYTES = 20 * 2**20
_DIMENSIONS = Path(__file__).with_name("dimensions.toml")
_HEADER = re.compile(r'^\["(.+)"\]$', re.MULTILINE)
_ALSO = re.compile(r"^also = \[([^]]*)", re.MULTILINE)
MODELOPT_CONFIG = "hf_quant_config.json"

_TIMEOUT_SECONDS = 10
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")


def load_config(model: str, revision: str | None = None) -> Config:
    """`model` is a Hub id, a model folder, or a config file of any name."""
    if path := local_path(model):
        return _read_model(path / "config.json" if path.is_dir() else path)
    if not is_hub_id(model):
        raise not_a_model(model)
    shipped = shipped_config(model) if revision is None else None
    return shipped or _read_model(fetch_config(model, revision))


def _read_model(path: Path) -> Config:
    """Older ModelOpt checkpoints describe their quantization only in a file beside the config."""
    config, beside = _read(path), path.with_name(MODELOPT_CONFIG)
    if path.name == "config.json" and not config.get("quantization_config") and beside.is_file():
        config["quantization_config"] = _read(beside)
    return config


def _read(path: Path) -> Config:
    next_step = "Give a Hub id, a model folder or a model's config.json."
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file. {next_step}")
        if path.stat().st_size > _LARGEST_CONFIG_BYTES:
            raise InputError(f"{path} is too large to be a model's config. {next_step}")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {next_step}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {next_step}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no JSON object. {next_step}")
    return config


def shipped_config(model: str) -> dict[str, Any] | None:
    wanted = model.lower()
    owner = next((owner for name, owner in _owners().items() if name.lower() == wanted), None)
    return None if owner is None else _resolved(owner)


def shipped_models() -> list[str]:
    return sorted(_owners(), key=str.lower)


@cache
def _sections() -> dict[str, str]:
    """Each entry's text. Parsing them all would cost a cold command a twentieth of its time."""
    _, *pieces = _HEADER.split(_DIMENSIONS.read_text(encoding="utf-8"))
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@cache
def _entry(owner: str) -> dict[str, Any]:
    return tomllib.loads(_sections()[owner])


@cache
def _owners() -> dict[str, str]:
    """Each shipped Hub id, and the entry that holds its dimensions."""
    owners = {}
    for owner, text in _sections().items():
        also = _ALSO.search(text)
        owners.update(dict.fromkeys([owner, *(also[1].split('"')[1::2] if also else ())], owner))
    return owners


def _resolved(owner: str) -> dict[str, Any]:
    entry = _entry(owner)
    config = _resolved(entry["like"]) if "like" in entry else {}
    for key, value in _as_json(entry).items():
        is_update = key.endswith("_config") and key in config
        config[key] = config[key] | value if is_update else value
    return {key: value for key, value in config.items() if key not in ("like", "also")}


def _as_json(value: Any) -> Any:
    """A fresh copy, with the two things that TOML lacks: null, and a short way to repeat."""
    if isinstance(value, dict):
        if "repeat" in value:
            return value["repeat"] * value["times"]
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(value)
    return None if value == "null" else value


def hint_for(model: str) -> str:
    """A sentence, with its leading space, that names a shipped model with a similar name."""
    by_short_name = {name.split("/")[-1].lower(): name for name in _owners()}
    short_name = model[:200].split("/")[-1].lower()
    nearest = get_close_matches(short_name, by_short_name, n=1, cutoff=0.7)
    if not nearest or by_short_name[nearest[0]].lower() == model.lower():
        return ""
    return f" Did you mean '{by_short_name[nearest[0]]}'? Its dimensions are built in."


def local_path(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        return path if model and path.exists() else None
    except (OSError, RuntimeError):  # too long for a path, or an unknown ~user
        return None


def is_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not model.endswith(".json")


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    if not is_hub_id(model):
        return None
    repository = _cache_folder() / f"models--{model.replace('/', '--')}"
    try:
        reference = repository / "refs" / (revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = repository / "snapshots" / commit if commit else None
        return snapshot if snapshot and snapshot.is_dir() else None
    except (OSError, ValueError):
        return None


def _cache_folder() -> Path:
    if folder := os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(folder).expanduser()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HF_HOME") or caches / "huggingface").expanduser() / "hub"


def check_reachable(model: str, revision: str | None) -> None:
    """One request, since a download retries for half a minute before it gives up."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model, "config.json", revision=revision)
    get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)


def fetch_config(model: str, revision: str | None) -> Path:
    """Falls back on the local cache when the Hub cannot be asked."""
    from huggingface_hub import hf_hub_download

    try:
        check_reachable(model, revision)
        path = Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # the Hub client's transport, and so its errors, vary by release
        snapshot = cached_snapshot(model, revision)
        if snapshot and (snapshot / "config.json").is_file():
            return snapshot / "config.json"
        raise _explained(error, model, revision) from error
    with suppress(Exception):  # few models have it, and mirrors differ in how they say so
        hf_hub_download(model, MODELOPT_CONFIG, revision=revision)
    return path


def _explained(error: Exception, model: str, revision: str | None) -> KvscopeError:
    from huggingface_hub import errors

    hint = hint_for(model)
    match error:
        case errors.HFValidationError():
            return not_a_model(model)
        case errors.GatedRepoError():
            return InputError(
                f"{model} is gated. Accept its terms on the Hub and set HF_TOKEN.{hint}"
            )
        case errors.RevisionNotFoundError():
            return InputError(f"{model} has no revision '{revision}'. Check its spelling.")
        case errors.RepositoryNotFoundError():
            return InputError(
                f"The Hub has no model '{model}'. "
                f"Check its spelling, or set HF_TOKEN if it is private.{hint}"
            )
        case errors.EntryNotFoundError() if not isinstance(error, errors.LocalEntryNotFoundError):
            return InputError(
                f"The Hub has no config.json for '{model}'. "
                f"Give a model in the transformers format.{hint}"
            )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return MachineError(
        f"Cannot get the config of '{model}' from the Hub ({cause}). "
        f"Check the name and the network, or give a model folder.{hint}"
    )


def not_a_model(model: str) -> InputError:
    return InputError(
        f"'{model[:200]}' is neither a file, a folder nor a Hub id such as Qwen/Qwen3-8B."
        + hint_for(model)
    )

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
_MODELOPT_CONFIG = "hf_quant_config.json"

_TIMEOUT_SECONDS = 10
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")


def load_config(model: str, revision: str | None = None) -> Config:
    """`model` is a Hub id, a model folder, or a config file of any name."""
    if path := local_path(model):
        return _read_config(path / "config.json" if path.is_dir() else path)
    if not _is_hub_id(model):
        raise _not_a_model(model)
    shipped = shipped_config(model) if revision is None else None
    return shipped or _read_config(_fetch_config(model, revision))


def _read_config(path: Path) -> Config:
    """Older ModelOpt checkpoints describe their quantization only in a file beside the config."""
    config, beside = _read_json(path), path.with_name(_MODELOPT_CONFIG)
    if path.name == "config.json" and not config.get("quantization_config") and beside.is_file():
        config["quantization_config"] = _read_json(beside)
    return config


def _read_json(path: Path) -> Config:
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


def shipped_config(model: str) -> Config | None:
    """The built-in config of a popular model, which needs neither the network nor a token."""
    wanted = model.lower()
    entry_id = next(
        (entry_id for name, entry_id in _entry_ids().items() if name.lower() == wanted), None
    )
    return None if entry_id is None else _entry_config(entry_id)


def shipped_models() -> list[str]:
    return sorted(_entry_ids(), key=str.lower)


@cache
def _entry_texts() -> dict[str, str]:
    """The TOML text of each entry, by Hub id. Parsing them all would slow a command by 5%."""
    _, *pieces = _HEADER.split(_DIMENSIONS.read_text(encoding="utf-8"))
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


@cache
def _entry(entry_id: str) -> dict[str, Any]:
    return tomllib.loads(_entry_texts()[entry_id])


@cache
def _entry_ids() -> dict[str, str]:
    """Maps each built-in Hub id to the id of the entry that holds its dimensions."""
    entry_ids = {}
    for entry_id, text in _entry_texts().items():
        also = _ALSO.search(text)
        entry_ids.update(
            dict.fromkeys([entry_id, *(also[1].split('"')[1::2] if also else ())], entry_id)
        )
    return entry_ids


def _entry_config(entry_id: str) -> dict[str, Any]:
    entry = _entry(entry_id)
    config = _entry_config(entry["like"]) if "like" in entry else {}
    for key, value in _as_json(entry).items():
        is_update = key.endswith("_config") and key in config
        config[key] = config[key] | value if is_update else value
    return {key: value for key, value in config.items() if key not in ("like", "also")}


def _as_json(value: Any) -> Any:
    """Copies a TOML value, and expands "null" and `{ repeat, times }`."""
    if isinstance(value, dict):
        if "repeat" in value:
            return value["repeat"] * value["times"]
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(value)
    return None if value == "null" else value


def _suggestion(model: str) -> str:
    """A sentence, with its leading space, that suggests a built-in model with a similar name."""
    by_short_name = {name.split("/")[-1].lower(): name for name in _entry_ids()}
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


def hub_id_of(model: str) -> str:
    """A path into the Hub's cache holds the model's id. Any other name is returned as it is."""
    in_cache = re.search(r"models--([\w.-]+?)--([\w.-]+)", model)
    return "/".join(in_cache.groups()) if in_cache else model


def _is_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not model.endswith(".json")


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    if not _is_hub_id(model):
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
    """Fails after one request, whereas a download would retry for half a minute."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model, "config.json", revision=revision)
    get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)


def _fetch_config(model: str, revision: str | None) -> Path:
    """Downloads config.json, or takes it from the local cache if that fails."""
    from huggingface_hub import hf_hub_download

    try:
        check_reachable(model, revision)
        path = Path(hf_hub_download(model, "config.json", revision=revision))
    except Exception as error:  # the Hub client's error types vary by release
        snapshot = cached_snapshot(model, revision)
        if snapshot and (snapshot / "config.json").is_file():
            return snapshot / "config.json"
        raise _hub_error(error, model, revision) from error
    with suppress(Exception):  # few models have this file, and mirrors report that differently
        hf_hub_download(model, _MODELOPT_CONFIG, revision=revision)
    return path


def download_files(model: str, revision: str | None, patterns: list[str]) -> Path:
    """Return the folder in the Hub's cache that has the model's files with these names."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        check_reachable(model, revision)
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the Hub client's error types vary by release
        snapshot = cached_snapshot(model, revision)
        if snapshot and (snapshot / "config.json").is_file():
            return snapshot
        raise _hub_error(error, model, revision) from error


def _hub_error(error: Exception, model: str, revision: str | None) -> KvscopeError:
    from huggingface_hub import errors

    hint = _suggestion(model)
    match error:
        case errors.HFValidationError():
            return _not_a_model(model)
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
        case errors.HfHubHTTPError(response=object(status_code=429)):
            return MachineError(
                f"The Hub refused the config of '{model}', because it has had too many requests "
                "from here. Wait a few minutes, set HF_TOKEN for a higher limit, or give a model "
                f"folder.{hint}"
            )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return MachineError(
        f"Cannot get the config of '{model}' from the Hub ({cause}). "
        f"Check the name and the network, or give a model folder.{hint}"
    )


def _not_a_model(model: str) -> InputError:
    return InputError(
        f"'{model[:200]}' is neither a file, a folder nor a Hub id such as Qwen/Qwen3-8B."
        + _suggestion(model)
    )

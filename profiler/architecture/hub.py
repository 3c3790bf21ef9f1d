"""The Hugging Face Hub and its local cache. The client is slow to import, so it comes last."""

import os
import re
from contextlib import suppress
from pathlib import Path

from profiler.architecture.shipped import hint_for
from profiler.core.errors import InputError, KvscopeError, MachineError

MODELOPT_CONFIG = "hf_quant_config.json"

_TIMEOUT_SECONDS = 10
_HUB_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")


def local_path(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        return path if model and path.exists() else None
    except (OSError, RuntimeError):  # too long for a path, or an unknown ~user
        return None


def is_hub_id(model: str) -> bool:
    return bool(_HUB_ID.fullmatch(model)) and not model.endswith(".json")


def _cache_folder() -> Path:
    if folder := os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(folder).expanduser()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HF_HOME") or caches / "huggingface").expanduser() / "hub"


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

"""Finds a model's config, and never its weights."""

import json
from pathlib import Path
from typing import Any

from profiler.core.errors import InputError, MachineError

Config = dict[str, Any]

_LARGEST_CONFIG_BYTES = 20 * 2**20


def load_config(model: str, revision: str | None = None) -> Config:
    """`model` is a Hub id, a model folder, or a config file of any name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return _read(path / "config.json")
    return _read(path if path.is_file() else _download(model, revision))


def _read(path: Path) -> Config:
    next_step = "Give a Hub id, a model folder or a model's config.json."
    try:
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


def _download(model: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision))
    except errors.HFValidationError as error:
        raise InputError(
            f"'{model}' is neither a file, a folder nor a Hub id such as Qwen/Qwen3-8B."
        ) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"{model} is gated. Accept its terms on the Hub and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{model} has no revision '{revision}'. Check its spelling.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"The Hub has no model '{model}'. Check its spelling, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the Hub client's transport, and so its errors, vary by release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise MachineError(
            f"Cannot get the config of '{model}' from the Hub ({cause}). "
            "Check the name and the network, or give a model folder."
        ) from error

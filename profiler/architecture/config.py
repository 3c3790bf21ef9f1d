"""Finds a model's config, and never its weights."""

import json
from pathlib import Path
from typing import Any

from profiler.architecture import hub
from profiler.architecture.shipped import shipped_config
from profiler.core.errors import InputError

Config = dict[str, Any]

_LARGEST_CONFIG_BYTES = 20 * 2**20


def load_config(model: str, revision: str | None = None) -> Config:
    """`model` is a Hub id, a model folder, or a config file of any name."""
    if path := hub.local_path(model):
        return _read_model(path / "config.json" if path.is_dir() else path)
    if not hub.is_hub_id(model):
        raise hub.not_a_model(model)
    shipped = shipped_config(model) if revision is None else None
    return shipped or _read_model(hub.fetch_config(model, revision))


def _read_model(path: Path) -> Config:
    """Older ModelOpt checkpoints describe their quantization only in a file beside the config."""
    config, beside = _read(path), path.with_name(hub.MODELOPT_CONFIG)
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

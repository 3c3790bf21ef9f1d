"""A model as a folder that an engine can open: its small files, and none of its weights."""

import json
from pathlib import Path
from typing import NamedTuple

from profiler.architecture.config import (
    Config,
    download_files,
    load_config,
    local_path,
    shipped_config,
)
from profiler.core.errors import KvscopeError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "tekken.json")


class ModelFolder(NamedTuple):
    path: Path
    config: Config
    warnings: tuple[str, ...] = ()

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.path)

    @property
    def has_processor(self) -> bool:
        """Whether it has the files that turn an image into a model's input."""
        return self.has_tokenizer and any((self.path / name).exists() for name in _PROCESSOR_FILES)

    @property
    def has_tensor_names(self) -> bool:
        return any(self.path.glob("*.safetensors"))


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in _TOKENIZER_FILES)


def model_folder(model: str, revision: str | None, with_code: bool, scratch: Path) -> ModelFolder:
    """A local folder is used as it is. Any other is made in `scratch`, under the model's name.

    `with_code` also fetches the Python files of a Hub model.
    """
    config, path = load_config(model, revision), local_path(model)
    if path and (path.is_dir() or path.name == "config.json"):
        return ModelFolder((path if path.is_dir() else path.parent).absolute(), config)
    folder = scratch / Path(model).name.removesuffix(".json")
    folder.mkdir(parents=True)
    if path:
        return _config_alone(config, folder)
    try:
        snapshot = download_files(model, revision, _SMALL_FILES + ["*.py"] * with_code)
    except KvscopeError:
        if revision or not shipped_config(model):
            raise
        return _config_alone(
            config,
            folder,
            f"The Hub did not give the files of {model}, so its built-in dimensions stand in for "
            "its config. If the model is gated, set HF_TOKEN.",
        )
    for file in snapshot.iterdir():
        (folder / file.name).symlink_to(file)
    found = ModelFolder(folder, load_config(str(folder)))
    if not found.has_tensor_names:
        _write_headers(model, revision, folder)
    return found


def _config_alone(config: Config, folder: Path, *warnings: str) -> ModelFolder:
    # `auto_map` names the model's own Python files, which are not here.
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    (folder / "config.json").write_text(json.dumps(kept), encoding="utf-8")
    return ModelFolder(folder, config, warnings)


def _write_headers(model: str, revision: str | None, folder: Path) -> None:
    """Write each safetensors file as far as its header, which has the tensors' names and types."""
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(model, revision=revision).files_metadata
    except Exception:  # offline, or another format: `has_tensor_names` then says so
        return
    for name, file in files.items():
        tensors = {
            key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
            for key, each in file.tensors.items()
        }
        header = json.dumps(tensors).encode()
        (folder / Path(name).name).write_bytes(len(header).to_bytes(8, "little") + header)

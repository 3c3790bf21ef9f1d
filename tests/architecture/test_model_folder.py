import json
from types import SimpleNamespace

import huggingface_hub
import pytest

from profiler.architecture import checkpoint_bytes
from profiler.architecture.model_folder import model_folder
from profiler.core.errors import MachineError
from tests.support.models import LLAMA

FILES = ("config.json", "tokenizer.json", "processor_config.json", "own.py", "model.safetensors")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub with one model. It fills a snapshot with the files that are asked for."""
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download(name):
        (snapshot / name).write_text(json.dumps(LLAMA))
        return snapshot / name

    def download_all(model, revision, allow_patterns):
        for name in huggingface_hub.utils.filter_repo_objects(FILES, allow_patterns=allow_patterns):
            download(name)
        return snapshot

    tensor = SimpleNamespace(dtype="I32", shape=[4, 8], data_offsets=(0, 128))
    headers = {"model.safetensors": SimpleNamespace(tensors={"q_proj.qweight": tensor})}
    answers = {
        "get_hf_file_metadata": lambda *args, **kwargs: None,
        "hf_hub_download": lambda model, name, revision: download("config.json"),
        "snapshot_download": download_all,
        "get_safetensors_metadata": lambda *args, **kwargs: SimpleNamespace(files_metadata=headers),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(huggingface_hub, name, answer)
    return snapshot


@pytest.fixture
def no_hub(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail)


@pytest.mark.parametrize("with_code", [False, True])
def test_a_hub_model_has_its_small_files_and_headers_but_no_weights(hub, tmp_path, with_code):
    folder = model_folder("acme/tiny-eagle", None, with_code, tmp_path / "scratch")
    assert folder.path.name == "tiny-eagle"  # vLLM tells a drafter's kind by its name
    assert (folder.has_processor, folder.has_tensor_names) == (True, True)
    assert (folder.path / "own.py").exists() is with_code
    assert not (hub / "model.safetensors").exists()
    assert checkpoint_bytes(str(folder.path), online=False).tensor_bytes == 128


def test_a_config_alone_names_no_code_that_it_lacks(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(LLAMA | {"auto_map": {"AutoConfig": "own.Config"}}))
    folder = model_folder(str(path), None, True, tmp_path / "scratch")
    assert json.loads((folder.path / "config.json").read_text()) == LLAMA
    assert (folder.has_tokenizer, folder.has_tensor_names) == (False, False)


def test_without_the_hub_only_a_built_in_model_has_a_folder(no_hub, tmp_path):
    folder = model_folder("Qwen/Qwen3-8B", None, False, tmp_path / "scratch")
    assert folder.config["hidden_size"] == 4096
    assert "built-in dimensions" in folder.warnings[0]
    with pytest.raises(MachineError, match="no route"):
        model_folder("acme/tiny", None, False, tmp_path / "scratch")

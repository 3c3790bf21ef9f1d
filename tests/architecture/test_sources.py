import json
import subprocess
import sys
from types import SimpleNamespace

import httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from profiler.architecture import Checkpoint, checkpoint_bytes, load_config
from profiler.core.errors import InputError, MachineError

COMMIT = "c0ffee"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """An empty cache, and a Hub that fails with `hub.error`."""
    state = SimpleNamespace(error=ConnectionError("no route"), cache=tmp_path / "cache")

    def fail(*_, **__):
        raise state.error

    monkeypatch.setenv("HF_HUB_CACHE", str(state.cache))
    for name in ("get_hf_file_metadata", "hf_hub_download", "get_safetensors_metadata"):
        monkeypatch.setattr(huggingface_hub, name, fail)
    return state


def cached_folder(hub, model):
    repository = hub.cache / f"models--{model.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    return repository / "snapshots" / COMMIT


def write_header(path, shape, size):
    tensor = {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"format": "pt"}, path.stem: tensor}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def write_index(folder, *files):
    index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(files)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_shipped_id_needs_no_hub_in_any_case():
    assert load_config("META-LLAMA/llama-3.1-70b-instruct")["num_hidden_layers"] == 80


def test_a_shipped_config_is_a_fresh_copy():
    load_config("google/gemma-3-4b-it")["text_config"].clear()
    assert load_config("google/gemma-3-4b-it")["text_config"]["hidden_size"] == 2560


def test_a_folder_wins_over_the_shipped_id_of_its_name(tmp_path, monkeypatch):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text('{"n_layer": 1}')
    monkeypatch.chdir(tmp_path)
    assert load_config("gpt2") == {"n_layer": 1}


def test_a_modelopt_file_beside_the_config_is_read_too(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    described = load_config(str(tmp_path))["quantization_config"]
    assert described == {"quantization": {"quant_algo": "FP8"}}


def test_a_revision_asks_the_hub_even_for_a_shipped_id():
    with pytest.raises(MachineError, match="no route"):
        load_config("Qwen/Qwen3-8B", "v2")


def test_the_cache_serves_when_the_hub_does_not(hub):
    (cached_folder(hub, "acme/model") / "config.json").write_text('{"n_layer": 2}')
    assert load_config("acme/model") == {"n_layer": 2}


def test_a_miss_names_the_nearest_shipped_model():
    with pytest.raises(MachineError, match=r"Did you mean 'meta-llama/Llama-3\.1-70B-Instruct'"):
        load_config("llama-3.1-70b-instrct")


@pytest.mark.parametrize(
    ("error", "next_step"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RepositoryNotFoundError, "Check its spelling"),
        (errors.RevisionNotFoundError, "has no revision"),
        (errors.EntryNotFoundError, "transformers format"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(hub, error, next_step):
    hub.error = error.__new__(error)  # their constructors differ between releases of the client
    with pytest.raises(InputError, match=next_step):
        load_config("acme/model")


@pytest.mark.parametrize(("status", "advice"), [(429, "Wait a few minutes"), (502, "the network")])
def test_a_rate_limit_is_not_blamed_on_the_name_or_the_network(hub, status, advice):
    response = httpx.Response(status, request=httpx.Request("HEAD", "http://hub.invalid"))
    hub.error = errors.HfHubHTTPError("refused", response=response)
    with pytest.raises(MachineError, match=advice):
        load_config("acme/model")


@pytest.mark.parametrize("model", ["", "missing.json", "./a/b", "a b", "x" * 5000, "a\0b"], ids=len)
def test_what_cannot_be_a_hub_id_is_not_looked_up(model):
    with pytest.raises(InputError, match="neither a file"):
        load_config(model)


@pytest.mark.parametrize("content", ["", "[]", "{", "[" * 100_000], ids=len)
def test_a_file_that_is_no_config_is_named(tmp_path, content):
    (tmp_path / "broken").write_text(content)
    with pytest.raises(InputError, match="broken"):
        load_config(str(tmp_path / "broken"))


def test_shards_are_added_up_and_a_second_layout_is_not(tmp_path):
    write_header(tmp_path / "a.safetensors", [4, 8], 64)
    write_header(tmp_path / "b.safetensors", [8], 32)
    write_header(tmp_path / "consolidated.safetensors", [40], 96)
    write_index(tmp_path, "a.safetensors", "a.safetensors", "b.safetensors")
    assert checkpoint_bytes(str(tmp_path), online=False) == Checkpoint(96, 40, 2, "folder")


def test_a_cached_checkpoint_is_read_offline(hub):
    write_header(cached_folder(hub, "acme/model") / "model.safetensors", [3, 5], 30)
    assert checkpoint_bytes("acme/model", online=False) == Checkpoint(30, 15, 1, "cache")


def test_a_partial_or_foreign_checkpoint_has_no_size(tmp_path):
    write_header(tmp_path / "a.safetensors", [4], 8)
    write_index(tmp_path, "a.safetensors", "b.safetensors")
    assert checkpoint_bytes(str(tmp_path), online=False) is None
    (tmp_path / "b.safetensors").write_text("version of a pointer file")
    assert checkpoint_bytes(str(tmp_path), online=False) is None


def test_the_hub_is_asked_for_headers_only_when_online(monkeypatch):
    assert checkpoint_bytes("acme/model", online=True) is None
    file = SimpleNamespace(tensors={"w": SimpleNamespace(data_offsets=(8, 20), shape=[2, 3])})
    answer = SimpleNamespace(files_metadata={"model.safetensors": file})
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "get_safetensors_metadata", lambda *_, **__: answer)
    assert checkpoint_bytes("acme/model", online=False) is None
    assert checkpoint_bytes("acme/model", online=True) == Checkpoint(12, 6, 1, "hub")


def test_a_shipped_model_imports_nothing_heavy():
    code = (
        "import sys; from profiler.architecture import *;"
        "read_architecture(load_config('gpt2')); checkpoint_bytes('gpt2', online=False);"
        "print([name for name in ('huggingface_hub', 'pydantic') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n"

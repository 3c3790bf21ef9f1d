"""vLLM's official CUDA wheel on a simulated GPU. The first test installs it."""

import json
import os
import subprocess
import sys

import pytest

from profiler.api.arguments import ignore
from profiler.core.figures import Outcome, Phase
from profiler.engines.registry import get_engine
from profiler.estimate import predict, read_request
from profiler.runner.simulate import Simulations
from tests.support.cli import KVSCOPE
from tests.support.models import LLAMA, QWEN3, QWEN3_NEXT

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SMALL = {"max_model_len": 4096, "max_num_seqs": 16, "max_num_batched_tokens": 2048}
KV_PER_TOKEN = 3 * 2 * 2 * 64 * 2  # layers × (key, value) × heads × head size × bytes
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


@pytest.fixture(scope="module")
def simulations():
    with Simulations(ignore) as running:
        yield running


@pytest.fixture
def start(simulations, tmp_path):
    def simulate(config=LLAMA, **settings):
        start.request = request_for(tmp_path, config, **settings)
        start.log = tmp_path / "engine.log"
        return simulations.simulate(start.request, None, start.log)

    start = simulate
    return start


def request_for(folder, config, **settings):
    model = config
    if isinstance(config, dict):
        model = folder / f"model{len(list(folder.iterdir()))}.json"
        model.write_text(json.dumps(config))
    fields = {"model": str(model), "gpu": "h100", "compile_cache": "warm"}
    return read_request(fields | {"settings": SMALL | settings})


def test_the_probe_the_log_reader_and_the_tables_agree_with_the_cuda_worker(start):
    prediction = start("Qwen/Qwen3-8B").prediction
    simulated, modelled = prediction.predicted, predict(start.request).predicted
    assert (prediction.method, prediction.outcome) == ("simulation", Outcome.OK)
    assert not any("could not be simulated" in each for each in prediction.warnings)
    assert simulated.kv_bytes_per_token == 36 * 2 * 8 * 128 * 2
    assert simulated.weights_bytes == pytest.approx(modelled.weights_bytes, rel=1e-3)
    assert simulated.kv_cache_tokens == pytest.approx(modelled.kv_cache_tokens, rel=0.01)
    assert simulated.cuda_graph_bytes == modelled.cuda_graph_bytes > 0
    assert prediction.sources["weights_bytes"] == prediction.sources["activation_bytes"]
    assert prediction.sources["cuda_graph_bytes"] == "calibration"

    reader, phases = get_engine("vllm").reader.new_log_reader(), []
    for line in start.log.read_text().splitlines():
        reader.feed(line)
        phases.append(reader.phase)
    logged = reader.readings()
    assert logged.failure is None
    assert {Phase.LOAD, Phase.PROFILE, Phase.KV_ALLOCATION} <= set(phases)
    assert logged.shared["kv_cache_tokens"] == simulated.kv_cache_blocks * 64
    assert logged.shared["max_concurrency"] == pytest.approx(simulated.max_concurrency, abs=0.006)
    for name in ("weights_bytes", "activation_bytes", "kv_cache_bytes"):
        assert getattr(logged.ranks[0], name) == pytest.approx(getattr(simulated, name), abs=2**24)


def test_a_drafter_and_lora_are_read_apart_from_the_model(start, tmp_path):
    draft = tmp_path / "draft.json"
    draft.write_text(json.dumps(LLAMA | {"num_hidden_layers": 1}))
    figures = start(
        speculative_config={
            "method": "draft_model",
            "model": str(draft),
            "num_speculative_tokens": 2,
        },
        enable_lora=True,
        kv_cache_memory_bytes="64MiB",
    ).prediction.predicted
    assert figures.kv_bytes_per_token == KV_PER_TOKEN * 4 // 3
    assert figures.drafter_kv_cache_bytes == figures.kv_cache_bytes // 4
    assert 0 < figures.lora_bytes < figures.drafter_weights_bytes < figures.weights_bytes


def test_each_pipeline_stage_has_its_own_layers(start):
    ranks = start(
        tensor_parallel_size=2, pipeline_parallel_size=2, kv_cache_memory_bytes="64MiB"
    ).prediction.ranks
    per_layer = KV_PER_TOKEN // 3 // 2
    assert [each.kv_bytes_per_token // per_layer for each in ranks] == [2, 2, 1, 1]


def test_state_layers_get_groups_of_their_own(start):
    layout = start(QWEN3_NEXT, kv_cache_memory_bytes="256MiB").prediction.kv_layout
    assert sorted(group.kind for group in layout) == ["FullAttention", "Mamba", "Mamba", "Mamba"]


def test_a_pool_that_is_too_small_is_vllms_refusal_with_the_layout(start):
    simulation = start(kv_cache_memory_bytes=KV_PER_TOKEN * 1024)
    assert simulation.prediction.outcome is Outcome.KV_CACHE_TOO_SMALL
    assert "max seq len (4096)" in simulation.failure.message
    assert simulation.prediction.predicted.max_concurrency == 0.25


def test_weights_that_do_not_fit_are_still_counted(start):
    prediction = start("meta-llama/Llama-3.1-70B-Instruct").prediction
    assert prediction.outcome is Outcome.OOM_LOAD
    assert prediction.predicted.weights_bytes == pytest.approx(141.1e9, rel=0.002)


def test_settings_that_vllm_rejects_are_its_refusal(start):
    prediction = start(tensor_parallel_size=3).prediction
    assert prediction.outcome is Outcome.INVALID_SETTINGS
    assert "must be divisible by tensor parallel size" in prediction.reason


def test_gptq_without_tensor_names_is_quantized_and_warned_of(start):
    config = LLAMA | {"hidden_size": 1024, "intermediate_size": 4096, "torch_dtype": "float16"}
    pool = {"kv_cache_memory_bytes": "64MiB", "max_model_len": 512}
    prediction = start(config | {"quantization_config": GPTQ}, **pool).prediction
    unquantized = predict(request_for(start.log.parent, config, **pool))
    assert prediction.ranks[0].parameter_bytes < 0.35 * unquantized.ranks[0].parameter_bytes
    assert any("tensor names" in each for each in prediction.warnings)


def test_kernels_are_chosen_as_in_the_official_image(start):
    block_fp8 = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    start(QWEN3 | {"quantization_config": block_fp8}, kv_cache_memory_bytes="64MiB")
    log = start.log.read_text()
    assert "deepgemm" in log.lower().replace("_", "")
    assert "kernels are disabled" not in log


def model_with_code(folder, code):
    folder.mkdir()
    auto_map = {"AutoConfig": "own.OwnConfig"}
    (folder / "config.json").write_text(
        json.dumps(QWEN3 | {"model_type": "own", "auto_map": auto_map})
    )
    (folder / "own.py").write_text(
        f"{code}\nfrom transformers import Qwen3Config\n"
        "class OwnConfig(Qwen3Config):\n    model_type = 'own'\n"
    )
    return folder


def test_a_models_code_runs_only_when_trusted_and_has_no_network_compiler_or_gpu(start, tmp_path):
    seen = tmp_path / "seen.json"
    code = f"""
import ctypes, json, shutil, socket, subprocess
def refused(call):
    try:
        call()
    except OSError as error:
        return "simulated start" in str(error)
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
json.dump([
    refused(lambda: socket.create_connection(("127.0.0.1", 9))),
    refused(lambda: subprocess.run(["/bin/true"])),
    refused(lambda: ctypes.CDLL("libcuda.so.1")),
    open(shutil.which("nvcc")).read() == "",
    getenv(b"CUDA_VISIBLE_DEVICES") == b"",
], open({str(seen)!r}, "w"))
"""
    model = model_with_code(tmp_path / "own", code)
    assert "trust_remote_code" in start(model).prediction.reason
    assert not seen.exists()
    trusted = start(model, trust_remote_code=True, kv_cache_memory_bytes="64MiB")
    assert trusted.prediction.outcome is Outcome.OK
    assert json.loads(seen.read_text()) == [True] * 5


def test_a_forward_pass_that_cannot_run_leaves_the_activation_to_the_model(start, tmp_path):
    code = """
import importlib
qwen3 = importlib.import_module("vllm.model_executor.models.qwen3")
qwen3.Qwen3Attention.forward = lambda *args, **kwargs: 1 / 0
"""
    prediction = start(
        model_with_code(tmp_path / "own", code), trust_remote_code=True, gpu_memory_utilization=0.05
    ).prediction
    assert prediction.outcome is Outcome.OK
    assert prediction.sources["activation_bytes"] == "model"
    assert prediction.sources["weights_bytes"] == "simulation"
    assert prediction.predicted.kv_bytes_per_token == 2 * KV_PER_TOKEN
    assert any("ZeroDivisionError" in each for each in prediction.warnings)


def test_the_command_needs_no_cuda_toolkit(start, tmp_path):
    """As root, a mount hides the toolkit from the command."""
    expected = start(gpu_memory_utilization=0.05).prediction.predicted
    line = json.dumps(dict(start.request) | {"settings": start.request.settings.given()})
    hide = 'for each in /usr/local/cuda*/; do [ ! -d "$each" ] || mount -t tmpfs none "$each"; done'
    hidden = ["unshare", "--mount", "sh", "-ec", f'{hide}; exec "$@"', "sh"]
    if subprocess.run([*hidden, sys.executable, "-V"], capture_output=True).returncode:
        pytest.skip("hiding the CUDA toolkit needs the right to mount")
    done = subprocess.run(
        [*hidden, *KVSCOPE, "estimate", "--simulate", "--from", "-"],
        input=line,
        env={name: value for name, value in os.environ.items() if "CUDA" not in name},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "vLLM 0.35.0, simulated" in " ".join(done.stdout.split())
    assert f" {expected.kv_cache_tokens:,} " in done.stdout

import json
import os
import shlex
import subprocess
import sys

import botocore.session
import pytest

from profiler.engines.tgi.deployment import on_sagemaker
from profiler.hardware.offers import shipped_hardware
from tests.support.cli import ROOT
from tests.support.models import LLAMA

MODEL = "meta-llama/Llama-3.1-70B-Instruct"
EXAMPLE = ("plan", MODEL, "--context", "128k")


def options(kvscope, *args):
    return [json.loads(line) for line in kvscope(*args, "--json").out.splitlines()]


def flat(text):
    return " ".join(text.split())


def test_the_json_has_the_contracts_fields_and_an_unknown_price_comes_last(kvscope):
    first, *_, last = options(kvscope, *EXAMPLE, "--concurrency", "4")
    assert first.keys() >= {"instance", "gpu", "gpu_count", "usd_per_hour", "settings", "predicted"}
    assert (first["price_date"], first["settings"]["max_model_len"]) == ("2026-07-20", 128_000)
    assert (last["instance"], last["usd_per_hour"]) == ("p5e.48xlarge", None)


def test_the_manual_shows_real_output(kvscope):
    page = (ROOT / "docs" / "planning.md").read_text()
    assert page.split("```text\n")[1].split("```")[0] in kvscope(*EXAMPLE, "--concurrency", "4").out
    output = flat(kvscope(*EXAMPLE, "--kv-quote", "14GB/32k").out)
    assert (
        "207 GB picks: • g7e.24xlarge (4 × RTX PRO 6000 Server) at $16.57/h. It holds 5. "
        "• p4d.24xlarge (8 × A100 SXM 40GB) at $21.96/h. It holds 3."
    ) in output
    assert (
        "2 × A100 SXM 80GB. It falls short. A request could have 61,376 tokens in the worst case, "
        "and 65,472 as predicted."
    ) in output
    assert "SageMaker's differs" in output


def test_own_hardware_is_planned_on(kvscope, workspace):
    rows = "GPU;Memory GiB;Compute capability;Instance;GPUs;Price\nX9;300,5;9,0;big;1;0,75\n"
    (workspace.path / "own.csv").write_text(rows)
    first = options(kvscope, *EXAMPLE, "--hardware", "own.csv")[0]
    assert (first["instance"], first["gpu"], first["usd_per_hour"]) == ("big", "X9", 0.75)
    owned = options(kvscope, *EXAMPLE, "--hardware", "own.csv", "--gpu", "2xx9")
    assert [(each["instance"], each["gpu_count"]) for each in owned] == [(None, 1), (None, 2)]


def test_the_emitted_line_is_estimated_as_planned(kvscope):
    asked = (
        *EXAMPLE,
        "--gpu",
        "2xh100",
        "--allow-quantized",
        "--enforce-eager",
        "--env",
        "NCCL_ALGO=b c",
    )
    line = kvscope(*asked, "--emit", "vllm").out
    (estimate,) = options(kvscope, "estimate", line, "--gpu", "h100")
    assert estimate["predicted"] == options(kvscope, *asked)[0]["predicted"]
    assert line.startswith("NCCL_ALGO='b c' vllm serve")


def test_the_emitted_tgi_line_is_estimated_as_planned(kvscope):
    words = shlex.split(kvscope(*EXAMPLE, "--emit", "tgi").out)
    option = options(kvscope, *EXAMPLE, "--engine", "tgi")[0]
    engine = (
        "--engine",
        "tgi",
        "--engine-version",
        option["engine_version"],
        "--gpu",
        option["gpu"],
    )
    (estimate,) = options(kvscope, "estimate", *words[words.index("--model-id") :], *engine)
    assert estimate["predicted"] == option["predicted"]
    assert words[words.index("--gpus") + 1] == str(option["gpu_count"])


@pytest.mark.parametrize("model", [MODEL, "tiny.json"])
def test_the_emitted_scenario_passes_a_dry_run(kvscope, workspace, model):
    (workspace.path / "tiny.json").write_text(json.dumps(LLAMA))
    asked = ("plan", model, "--context", "128k", "--concurrency", "4")
    (workspace.path / "elsewhere").mkdir()
    (workspace.path / "elsewhere" / "s.yaml").write_text(kvscope(*asked, "--emit", "scenario").out)
    (run,) = options(kvscope, "run", "elsewhere/s.yaml", "--dry-run")
    assert run["settings"] == options(kvscope, *asked)[0]["settings"]
    load = run["workload"]
    assert (load["concurrency"], load["prompt_tokens"][0] + load["output_tokens"]) == (4, 128_000)


def test_sagemaker_has_every_instance_type_that_is_offered_for_it():
    service = botocore.session.get_session().get_service_model("sagemaker")
    known = service.shape_for("ProductionVariantInstanceType").enum
    offers = shipped_hardware().instances
    assert on_sagemaker(offers) == [each for each in offers if f"ml.{each.instance}" in known]


@pytest.mark.slow
def test_the_sagemaker_script_creates_its_endpoint(kvscope, monkeypatch, tmp_path):
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("HF_TOKEN", "planned-with-this-token")
    # Of the GPU instances on offer, moto knows only g4dn.
    model = "meta-llama/Llama-3.1-8B-Instruct"
    asked = ("--context", "8k", "--dtype", "float16", "--instance", "g4dn")
    script = kvscope("plan", model, *asked, "--emit", "sagemaker").out
    assert "planned-with-this-token" not in script
    for name in [each for each in os.environ if each.startswith("AWS_") or "proxy" in each.lower()]:
        monkeypatch.delenv(name)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        for name, value in {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*moto.get_host_and_port()),
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "SAGEMAKER_ROLE_ARN": "arn:aws:iam::123456789012:role/test",
            "HF_TOKEN": "deployed-with-this-token",
        }.items():
            monkeypatch.setenv(name, value)
        name = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
        client = boto3.Session().client("sagemaker")
        assert client.describe_endpoint(EndpointName=name)["EndpointStatus"] == "InService"
        (variant,) = client.describe_endpoint_config(EndpointConfigName=name)["ProductionVariants"]
        container = client.describe_model(ModelName=name)["PrimaryContainer"]
    finally:
        moto.stop()
    assert variant["InstanceType"] == "ml.g4dn.12xlarge"
    assert 600 < variant["ContainerStartupHealthCheckTimeoutInSeconds"] <= 3600
    assert ".eu-west-1.amazonaws.com/huggingface-pytorch-tgi-inference:" in container["Image"]
    assert container["Environment"] == {
        "HF_MODEL_ID": model,
        "HF_TOKEN": "deployed-with-this-token",
        "SM_NUM_GPUS": "4",
        "DTYPE": "float16",
        "MAX_INPUT_TOKENS": "7999",
        "MAX_TOTAL_TOKENS": "8000",
        "MAX_BATCH_PREFILL_TOKENS": "8000",
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--context", "1M"), "takes at most 131,072 tokens"),
        (("--context", "long"), "--context: expected a whole number"),
        (("--concurrency", "0"), "--concurrency: must be more than 0"),
        (("--concurrency", "8", "--max-num-seqs", "4"), "--max-num-seqs is too low"),
        (("--concurrency", "200", "--max-num-batched-tokens", "128"), "Raise it to 200"),
        (("--engine", "tgi", "--concurrency", "8", "--max-batch-size", "4"), "size is too low"),
        (("--emit", "tgi", "--concurrency", "8", "--max-concurrent-requests", "4"), "too low"),
        (("--emit", "tgi", "--context", "8k", "--max-batch-total-tokens", "4k"), "to 8,000"),
        (("--speculative-config", '{"model": "Qwen/Qwen3-32B"}'), "num_speculative_tokens"),
        (("--engine", "tgi", "--env", "SPECULATE=3"), "no draft model"),
        (("--tensor-parallel-size", "3"), "have 1, 2, 4, 8 GPUs"),
        (("--context", "8k", "--max-model-len", "4k"), "Give one of them"),
        (("--gpu", "h101"), "Unknown GPU"),
        (("--gpu", "0xh100"), "give from 1 to 64"),
        (("--instance", "g5.xlarg"), "Did you mean 'g5.xlarge'"),
        (("--hardware", "absent.csv"), "Cannot read absent.csv"),
        (("--gpu", "1xt4", "--emit", "vllm"), "nothing to emit"),
        (("--gpu", "h100", "--emit", "sagemaker"), "Leave out --gpu"),
        (("--engine", "vllm", "--emit", "tgi"), "is for tgi"),
        (("--engine", "transformers"), "A plan is for a server"),
        (("--concurency", "4"), "Did you mean '--concurrency'"),
    ],
)
def test_bad_input(kvscope, args, message):
    assert message in kvscope("plan", MODEL, *args, status=2).err


@pytest.mark.parametrize("target", ["vllm", "tgi", "sagemaker", "scenario"])
@pytest.mark.parametrize("given", [("--env", "HF_TOKEN=sesame"), ("--api-key", "sesame")])
def test_no_secret_is_written_out(kvscope, target, given):
    done = kvscope(*EXAMPLE, *given, "--emit", target, status=2)
    assert "would write a secret" in done.err
    assert "sesame" not in done.out + done.err


def test_what_may_change_the_purchase_stands_above_the_tables(kvscope):
    output = kvscope(*EXAMPLE, "--engine-version", "0.19").out
    assert "0.95, g7e.12xlarge (2 × RTX PRO 6000 Server) at $8.29/h fits too" in flat(
        output.partition("Options")[0]
    )
    output = kvscope("plan", "Qwen/Qwen3-8B", "--context", "8K", "--concurrency", "100").out
    assert "would be cheaper. Add --max-replicas" in flat(output.partition("Options")[0])
    output = kvscope(*EXAMPLE, "--users", "40").out
    assert "passed on to the engine: --users" in flat(output.partition("Options")[0])


def test_an_unknown_compute_capability_is_not_passed_over(kvscope, workspace):
    (workspace.path / "own.csv").write_text("gpu,memory_gib\nX9,300.5")
    asked = (*EXAMPLE, "--hardware", "own.csv", "--gpu", "1xX9")
    assert "#1: The GPU's compute capability is unknown" in kvscope(*asked).out
    assert "compute capability is unknown" in kvscope(*asked, "--emit", "vllm").err


@pytest.mark.slow
def test_the_rules_are_judged_on_memory_alone(kvscope):
    output = flat(kvscope(*EXAMPLE, "--min-tokens-per-second", "1000", "--rules").out)
    assert "at $21.96/h. It holds 4." in output


def test_a_refusal_that_no_machine_escapes_is_told_once(kvscope):
    assert kvscope(*EXAMPLE, "--quantization", "awq").out.count("needs a checkpoint") == 1


def test_a_terminal_without_unicode(workspace):
    workspace.env["PYTHONIOENCODING"] = "ascii"
    assert "g7e.12xlarge (2 ? RTX" in workspace.kvscope(*EXAMPLE).stdout


def test_data_parallel_engines_share_the_requests(kvscope):
    asked = ("Qwen/Qwen3-8B", "--context", "32K", "--gpu", "2xl40s", "--concurrency", "8")
    (option,) = options(kvscope, "plan", *asked, "-dp", "2")
    assert (option["gpu_count"], option["settings"]["tensor_parallel_size"]) == (2, 1)
    assert option["full_length_requests"] == 2 * int(option["interval"]["max_concurrency"][0])
    assert option["bounds"]["max_tokens_per_s"] is None


def test_a_plan_counts_a_drafter_and_offloaded_weights(kvscope):
    asked = ("plan", "Qwen/Qwen3-8B", "--context", "8K", "--gpu", "l4")
    drafter = '{"model": "Qwen/Qwen3-4B", "num_speculative_tokens": 3}'
    assert options(kvscope, *asked)[0]["gpu_count"] == 1
    assert options(kvscope, *asked, "--speculative-config", drafter)[0]["gpu_count"] == 2
    larger = ("plan", "Qwen/Qwen3-14B", *asked[2:], "--cpu-offload-gb", "14")
    assert options(kvscope, *larger)[0]["gpu_count"] == 1

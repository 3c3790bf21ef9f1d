"""Writes what the installed release makes into a new folder: python -m tests.compat.freeze DIR"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import profiler
from tests.compat import surface
from tests.support import logs
from tests.support.cli import ROOT, Workspace, json_lines
from tests.support.models import LLAMA
from tests.support.pages import PageServer, vllm_metrics, vllm_pages

COMMANDS = [
    *("", "run", "import", "attach", "report", "compare", "estimate", "plan", "calibrate"),
    *("submit", "status", "cancel", "fetch", "task", "doctor", "init", "schema"),
]

TINY = {"model": "./model"}
HUB = {"model": "Qwen/Qwen3-8B"}
STAND_IN = TINY | {"engine": {"command": ["vllm-stand-in"], "version": "0.35.0"}}
WORKLOAD = {"concurrency": 2, "prompt_tokens": [17, 33], "output_tokens": 8}
ON_CPU = {"cpu": STAND_IN | {"settings": {"kv_cache_memory_bytes": "256MiB"}, "workload": WORKLOAD}}
ON_GPUS = {
    "gpu": STAND_IN
    | {
        "settings": {"gpu_memory_utilization": 0.1},
        "include": [{"max_model_len": 1024, "tp": 2}, {"max_model_len": 131072}],
        "workload": WORKLOAD,
        "thresholds": {"weights": "2%"},
    },
    "tgi": TINY
    | {"engine": {"name": "tgi", "version": "3.3.7"}, "settings": {"max_model_len": 1024}},
    "transformers": TINY
    | {
        "engine": {"name": "transformers", "command": ["hf-stand-in"]},
        "settings": {"load_format": "dummy", "max_num_seqs": 8},
    },
    "limit": STAND_IN
    | {
        "find": {"largest": "max_num_seqs", "up_to": 2},
        "env": {"STAND_IN_MOST_SEQS": "1"},
        "workload": WORKLOAD,
    },
    "invalid": STAND_IN | {"workload": {"prompt_tokens": 5000}},
    "timeout": STAND_IN | {"env": {"STAND_IN_FAULT": "hang"}, "timeouts": {"startup": 1}},
    "error": STAND_IN | {"env": {"STAND_IN_FAULT": "crash"}},
    "skipped": STAND_IN | {"settings": {"tp": 4}},
}

_PINNED = {"engine": {"version": "0.35.0"}}
_SETTINGS = {
    "max_model_len": ["4K", "auto"],
    "max_num_seqs": [8],
    "max_num_batched_tokens": ["64K"],
    "gpu_memory_utilization": ["90%", 1],
    "kv_cache_memory_bytes": ["1GiB"],
    "num_gpu_blocks_override": [512],
    "block_size": [32],
    "dtype": ["half", "auto"],
    "kv_cache_dtype": ["fp8"],
    "quantization": ["fp8"],
    "tp": [1, 2],
    "pp": [2],
    "cudagraph_mode": ["off", "piecewise"],
    "cudagraph_capture_sizes": [[8, 1, 2]],
    "max_cudagraph_capture_size": [64],
    "enforce_eager": [True, False],
    "enable_prefix_caching": [False],
    "enable_chunked_prefill": [True],
    "enable_extensible_kv_cache": [False],
    "load_format": ["dummy"],
    "revision": ["main"],
    "hf_overrides": [{"num_hidden_layers": 2, "note": "é"}],
    "trust_remote_code": [True],
    "skip_tokenizer_init": [True],
}
_POINTS = [{name: value} for name, values in _SETTINGS.items() for value in values]
FOR_IDS = {
    "settings": TINY | _PINNED | {"include": [{}, *_POINTS]},
    "axes": HUB
    | {"sweep": {"engine_version": [0.34, 0.35], "compile_cache": ["shared", "cold", "warm"]}},
    "repeats": HUB | _PINNED | {"repeats": 2, "timeouts": {"startup": 5}},
    "workload": HUB | _PINNED | {"workload": WORKLOAD},
    "default-workload": HUB | _PINNED | {"workload": {}},
    "env-and-arguments": HUB
    | _PINNED
    | {
        "env": {"A": "1", "HF_TOKEN": "made-up"},
        "extra_args": ["--seed", 1, "--api-key", "made-up"],
    },
    "command": HUB | {"engine": {"command": "vllm-stand-in --api-key made-up"}},
    "image": HUB | {"engine": {"image": "example.org/vllm:v0.35.0", "runtime": "docker"}},
    "image-file": HUB | {"engine": {"image": "./vllm.sif", "version": "0.35.0"}},
    "tgi": HUB | {"engine": {"name": "tgi", "image": "example.org/tgi:3.3.7"}},
    "transformers": ON_GPUS["transformers"],
}

_ESTIMATE = "estimate Qwen/Qwen3-8B --gpu h100"
_PLAN = "plan Qwen/Qwen3-8B --context 8k --concurrency 4 --instance g6e.xlarge"
_COMPARE = "compare logs/ok.log logs/smaller.log --gpu l4"
CALLS = [
    f"{_ESTIMATE} --max-model-len 8K --explain --rules --json",
    f"{_ESTIMATE} --engine-version 0.19 --calibration calibration.json --json",
    f"{_ESTIMATE} --engine tgi --max-model-len 4K --json",
    f"{_ESTIMATE} --engine transformers --max-model-len 4K --json",
    "estimate Qwen/Qwen3-32B --gpu l4 --max-model-len 4K --json",
    "estimate 70.6B --rules --kv-quote 14GB/32k --max-model-len 128k --json",
    "estimate --from requests.jsonl --json",
    f"{_PLAN} --json",
    *(f"{_PLAN} --emit {target}" for target in ("vllm", "tgi", "sagemaker", "scenario")),
    "run scenarios/cpu.yaml --dry-run --json",
    "import logs --gpu l4 --json",
    "report measurements.jsonl --json",
    "report results --json",
    *(
        f"report results/gpu --format {form}"
        for form in ("table", "csv", "markdown", "json", "parquet", "html")
    ),
    f"{_COMPARE} --threshold weights=1% --json",
    *(
        f"{_COMPARE} --format {form}"
        for form in ("table", "markdown", "json", "junit", "bencher", "github-action-benchmark")
    ),
    "compare results/gpu results/gpu --json",
    "calibrate results/gpu results/imported measurements.jsonl --out again.json --json",
    "submit scenarios/cpu.yaml --to slurm --out dry --dry-run --json",
    "submit scenarios/cpu.yaml --to slurm --out new --json",
    "status submitted --json",
    "doctor --json",
]


def written_logs():
    def failing(lines, message):
        return [*lines, logs.vllm_line(message, "ERROR")]

    whole = logs.vllm_log()
    opening, loaded, sized = whole[:3], whole[:4], whole[:7]
    return {
        "ok": whole,
        "smaller": logs.vllm_log(tokens=16_384),
        "tgi": logs.tgi_log(),
        "incomplete": sized,
        "oom-load": failing(opening, logs.OUT_OF_MEMORY),
        "oom-profile": failing(loaded, logs.OUT_OF_MEMORY),
        "oom-graphs": failing([*sized, "Capturing CUDA graphs:   0%| | 0/3"], logs.OUT_OF_MEMORY),
        "oom-warmup": failing(whole[:-1], logs.OUT_OF_MEMORY),
        "no-cache": failing(loaded, "ValueError: No available memory for the cache blocks."),
        "busy-gpu": failing(
            whole[:2],
            "ValueError: Free memory on device (10.0/21.98 GiB) on startup is less than desired "
            "GPU memory utilization (0.9, 19.78 GiB).",
        ),
    }


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_json(path, data):
    write(path, json.dumps(data, indent=1) + "\n")


def write_inputs():
    write_json("model/config.json", LLAMA)
    write("ids/vllm.sif", "This stands in for an image.\n")
    for folder, scenarios in {"scenarios": ON_CPU | ON_GPUS, "ids": FOR_IDS}.items():
        for name, scenario in scenarios.items():
            text = json.dumps(scenario).replace("./model", "../model")
            write(f"{folder}/{name}.yaml", text + "\n")
    for name, lines in written_logs().items():
        write(f"logs/{name}.log", logs.text_of(lines))
    request = HUB | {"gpu": "h100", "engine_version": "0.19.0", "settings": {"max_model_len": 8192}}
    observed = {"weights_gib": 15.27, "kv_cache_gib": 50.0, "kv_cache_tokens": 364_080}
    measurement = {"id": "made-up", "request": request, "observed": observed}
    write("measurements.jsonl", json.dumps(measurement | {"assumed": ["max_num_seqs"]}) + "\n")
    write("requests.jsonl", logs.text_of(map(json.dumps, [request, {"gpu": "h100"}])))


def succeed(line):
    done = surface.kvscope(*line.split())
    assert done.returncode == 0, done.stderr
    return done


def write_results(folder, gpus):
    for workspace, scenarios in ((Workspace(folder), ON_CPU), (gpus, ON_GPUS)):
        for name in scenarios:
            call = ("run", f"scenarios/{name}.yaml", "--out", f"results/{name}")
            workspace.kvscope(*call, status=3 if name == "error" else 0)
    for path in Path("results").glob("*/*/evidence.json"):  # a command may name kvscope's files
        path.write_text(
            path.read_text().replace(str(Path(profiler.__file__).parents[1]), "~/kvscope")
        )
    real = min(ROOT.glob("results/upgrade/*/record.json")).parent
    bulky = shutil.ignore_patterns("engine.log", "metrics.txt", "samples.csv")
    shutil.copytree(real, Path("results/real-cpu", real.name), ignore=bulky)
    succeed("import logs --gpu l4 --out results/imported")
    server = PageServer(vllm_pages(vllm_metrics(0.25, 3, 2)))
    succeed(f"attach {server.url} --duration 1 --gpu h100 --out results/attached")
    server.stop()
    succeed("report measurements.jsonl --json --out measured.jsonl")
    succeed("calibrate results measurements.jsonl --out calibration.json")
    succeed("submit scenarios/cpu.yaml --to slurm --out submitted")


def snapshots(gpus):
    def ids(done):
        return [row["id"] for row in json_lines(done)]

    dry_runs = {name: f"run ids/{name}.yaml --dry-run --json" for name in FOR_IDS}
    calibrated = {"engine_version": "0.19.0", "max_model_len": 8192}
    prediction = profiler.predict(
        HUB["model"], "h100", calibration="calibration.json", **calibrated
    )
    return {
        "options": {command: surface.options_of(command) for command in COMMANDS},
        "calls": {line: surface.answer_to(line) for line in CALLS},
        "ids": {
            "cpu": {name: ids(succeed(line)) for name, line in dry_runs.items()},
            "gpu": {"settings": ids(gpus.kvscope(*dry_runs["settings"].split()))},
        },
        "python": {
            "api": surface.python_api(),
            "columns": list(profiler.load_results("results").columns),
            "prediction": prediction.to_dict(),
        },
    }


def freeze(target):
    with tempfile.TemporaryDirectory() as scratch, surface.working_in(Path(scratch)) as folder:
        gpus = surface.with_gpus(folder)
        machine = [each.name for each in folder.iterdir()]
        write_inputs()
        write_results(folder, gpus)
        # A job's script and order hold the paths of the machine that submitted it.
        skipped = shutil.ignore_patterns(*machine, ".*", "cache", "submitted")
        shutil.copytree(folder, target, ignore=skipped)
        note = "submitted/.jobs/1/submission.json"
        write(target / note, Path(note).read_text())
        for name, snapshot in snapshots(gpus).items():
            write_json(target / f"{name}.json", snapshot)


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).absolute())

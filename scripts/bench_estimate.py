"""Time `kvscope estimate` beside aiconfigurator's KV estimate, cold and per prediction.

Both are installed, byte-compiled, in a temporary environment. It exits 1 on a miss.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
RIVAL = "aiconfigurator-core==0.12.*"
LEAST_COLD_RATIO, LEAST_WARM_RATIO = 3, 10
MODEL = "Qwen/Qwen3-32B"

# Each defines predict(batch), which returns KV tokens for the same model, GPU and settings.
OURS = f"""
import profiler
def predict(batch):
    return profiler.predict(
        "{MODEL}", "h100", engine_version="0.19.0", tensor_parallel_size=2, max_num_seqs=batch,
        max_num_batched_tokens=8192, gpu_memory_utilization=0.9,
    ).predicted.kv_cache_tokens
"""
THEIRS = f"""
from aiconfigurator_core.sdk.memory import estimate_kv_cache
def predict(batch):
    return estimate_kv_cache(
        "{MODEL}", "h100_sxm", "vllm", "0.24.0", tp_size=2, max_batch_size=batch,
        max_num_tokens=8192, memory_fraction_kind="of_total", memory_fraction_value=0.9,
    )["total_kv_size_tokens"]
"""
# Every call has another batch size, so that no cache of whole answers can help.
WARM_LOOP = """
import json, statistics, time
assert predict(1) > 0
seconds = []
for batch in range(2, 402):
    started = time.perf_counter()
    predict(batch)
    seconds.append(time.perf_counter() - started)
print(json.dumps(statistics.median(seconds)))
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd="/").stdout


def seconds_taken(*command: str | Path) -> float:
    started = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - started


def compare(environment: Path, trials: int) -> bool:
    python, kvscope = environment / "bin" / "python", environment / "bin" / "kvscope"
    flags = ["--gpu", "h100", "--engine-version", "0.19.0", "-tp", "2", "--max-num-seqs", "256"]
    commands: list[tuple[str | Path, ...]] = [
        (kvscope, "estimate", MODEL, *flags),
        (python, "-c", f"{THEIRS}print(predict(256))"),
    ]
    turns = [[seconds_taken(*command) for command in commands] for _ in range(trials + 1)][1:]
    cold = [median(seconds) for seconds in zip(*turns, strict=True)]
    warm = [json.loads(output_of(python, "-c", code + WARM_LOOP)) for code in (OURS, THEIRS)]
    holds = True
    for name, (ours, theirs), least in (
        ("cold command", cold, LEAST_COLD_RATIO),
        ("per prediction", warm, LEAST_WARM_RATIO),
    ):
        print(
            f"{name}: kvscope {ours * 1000:,.2f} ms, aiconfigurator {theirs * 1000:,.2f} ms: "
            f"{theirs / ours:.1f}x (target: at least {least}x)"
        )
        holds &= theirs / ours >= least
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7)
    parser.add_argument("--environment", type=Path, help="keep the environment in this folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        environment = (args.environment or Path(scratch)).resolve()
        output_of(sys.executable, "-m", "venv", environment)
        output_of(environment / "bin" / "pip", "install", "--quiet", ROOT, RIVAL)
        sys.exit(not compare(environment, args.trials))


if __name__ == "__main__":
    main()

"""Time a cold `kvscope plan` over the whole catalogue beside one cold `estimate`.

kvscope is installed, byte-compiled, in a temporary environment. It exits 1 on a miss.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
MOST_RATIO, MOST_RATIO_WITH_REPLICAS, TRIALS = 2, 3, 15
MODEL = "meta-llama/Llama-3.1-70B-Instruct"
QUESTION = ("plan", MODEL, "--context", "128k")
COMMANDS = {
    "estimate": ("estimate", MODEL, "--gpu", "h100", "-tp", "4", "--max-model-len", "128k"),
    "plan": (*QUESTION, "--concurrency", "4"),
    "plan with FP8 allowed": (
        *QUESTION,
        "--concurrency",
        "4",
        "--allow-fp8-kv",
        "--allow-quantized",
    ),
    "plan where nothing fits": (*QUESTION, "--concurrency", "1000"),
    "plan with replicas": (*QUESTION, "--concurrency", "100", "--max-replicas", "16"),
}


def seconds_taken(*command: str | Path) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/")
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([Path(folder, "bin", "pip"), "install", "--quiet", ROOT], check=True)
        kvscope = Path(folder, "bin", "kvscope")
        turns = [
            [seconds_taken(kvscope, *args) for args in COMMANDS.values()] for _ in range(TRIALS)
        ]
    times = dict(zip(COMMANDS, map(median, zip(*turns, strict=True)), strict=True))
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1000:.0f} ms, {seconds / times['estimate']:.2f}x")
    most = dict.fromkeys(times, MOST_RATIO) | {"plan with replicas": MOST_RATIO_WITH_REPLICAS}
    sys.exit(any(times[name] > most[name] * times["estimate"] for name in times))


if __name__ == "__main__":
    main()

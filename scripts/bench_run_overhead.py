"""Time `kvscope run` against a bare start-wait-stop script with the same workload.

Both start the tests' stand-in server on a stand-in GPU, since real starts vary by more than the
overhead. Run `python scripts/bench_run_overhead.py` in a checkout. It exits 1 on a miss.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
LARGEST_RATIO = 1.05
WORKLOAD = {"concurrency": 4, "prompt_tokens": 256, "output_tokens": 16}

BARE_SCRIPT = """
import json, socket, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

command, workload = json.loads(sys.argv[1])
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
server = subprocess.Popen([*command, "model", "--host", "127.0.0.1", "--port", str(port)])
url, fetch = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({})).open
while server.poll() is None:
    try:
        fetch(url + "/health")
        break
    except OSError:
        time.sleep(0.05)
body = {"prompt": [10] * workload["prompt_tokens"], "max_tokens": workload["output_tokens"]}
bodies = [json.dumps(body).encode()] * workload["concurrency"]
with ThreadPoolExecutor(len(bodies)) as pool:
    list(pool.map(lambda data: fetch(url + "/v1/completions", data).read(), bodies))
server.terminate()
server.wait()
"""


def seconds_taken(command: list[str], folder: Path, env: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-seconds", type=float, default=30)
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    support = import_module("tests.support.cli")

    ratios = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = os.environ | import_module("tests.support.nvml").StandInNvml.create(folder).env
        env |= {"STAND_IN_START_S": str(args.start_seconds), "CUDA_VISIBLE_DEVICES": "0"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is byte-compiled
        support.Workspace(folder).scenario(workload=WORKLOAD)
        bare = [sys.executable, "-c", BARE_SCRIPT, json.dumps([support.STAND_IN_COMMAND, WORKLOAD])]
        ours = [*support.KVSCOPE, "run", "scenario.yaml", "--force"]
        seconds_taken([*ours, "--dry-run"], folder, env)
        for _ in range(args.trials):
            bare_s, ours_s = seconds_taken(bare, folder, env), seconds_taken(ours, folder, env)
            ratios.append(ours_s / bare_s)
            print(f"bare script {bare_s:.2f} s, kvscope run {ours_s:.2f} s: {ratios[-1]:.3f}x")
    print(f"median {median(ratios):.3f}x on a stand-in server (target: at most {LARGEST_RATIO}x)")
    sys.exit(median(ratios) > LARGEST_RATIO)


if __name__ == "__main__":
    main()

"""Time `kvscope import` on a server's log of 1 GB, and compare its memory with a small one's.

Each kind of filler follows a real start-up. It exits 1 on a miss.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LEAST_MB_PER_S, MOST_MEMORY_RATIO = 50, 1.2
STAMP = "(APIServer pid=1) INFO 01-02 03:04:05"
SERVED = '(APIServer pid=1) INFO:     10.0.0.7:41532 - "POST /v1/completions HTTP/1.1" 200 OK'
ERROR = "(APIServer pid=1) ERROR 01-02 03:04:05 [serving.py:1]"
FILLERS = {
    "requests and statistics": [
        *[SERVED] * 9,
        f"{STAMP} [loggers.py:1] Engine 000: Avg prompt throughput: 812.0 tokens/s, Running: 3 "
        "reqs, Waiting: 0 reqs, GPU KV cache usage: 41.5%, Prefix cache hit rate: 0.0%",
    ],
    "logged prompts": [
        f"{STAMP} [logger.py:1] Received request cmpl-1: prompt: '{'Tell me more. ' * 100}'"
    ],
    "one request in ten failing with a traceback": [
        *[SERVED] * 9,
        *[f'{ERROR}   File "/lib/vllm/serving.py", line 1, in create', f"{ERROR}     await x"] * 10,
        f"{ERROR} ValueError: This model's maximum context length is 4096 tokens.",
    ],
    "lines of 1 MB, full of keywords": ["KV cache size 1, (Error: 2 GiB " * 33_000],
}


def write_log(path: Path, start: str, lines: list[str], size: int) -> None:
    block, source = "", cycle(lines)
    while len(block) < 2**20:
        block += f"{next(source)}\n"
    with path.open("w") as file:
        file.write(start)
        for _ in range(size // len(block)):
            file.write(block)


def import_log(path: Path, tokens: int) -> tuple[float, float]:
    """Return MB per second, start-up included, and the peak resident MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "profiler", "import", str(path), "--json"]
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        usage = os.wait4(child.pid, 0)[2]
        seconds = time.perf_counter() - started
        output.seek(0)
        if json.load(output)["observed"]["kv_cache_tokens"] != tokens:
            sys.exit(f"{path} was misread.")
    return path.stat().st_size / 1e6 / seconds, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    size = parser.parse_args().megabytes * 10**6
    run = min((ROOT / "results" / "quickstart").iterdir())
    log = re.sub(r"APIServer pid=\d+", "APIServer pid=1", (run / "engine.log").read_text())
    start = "".join(log.partition("startup complete.\n")[:2])
    tokens = json.loads((run / "record.json").read_text())["observed"]["kv_cache_tokens"]
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        for name, lines in FILLERS.items():
            write_log(path, start, lines, size // 50)
            _, small = import_log(path, tokens)
            write_log(path, start, lines, size)
            speed, large = import_log(path, tokens)
            print(
                f"{name}: {speed:.0f} MB/s (target: {LEAST_MB_PER_S}), {large:.0f} MB resident, "
                f"{large / small:.2f}x that of a log 50 times smaller"
            )
            holds &= speed >= LEAST_MB_PER_S and large / small <= MOST_MEMORY_RATIO
    sys.exit(not holds)


if __name__ == "__main__":
    main()

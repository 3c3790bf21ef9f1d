"""Time `kvscope report` and `kvscope compare` on 1,000 and on 10,000 runs. It exits 1 on a miss.

A second round takes 100 and 1,000 runs that each have a ramp of 8 workloads with their time series.
The runs are copies of a stored one with made-up settings and figures, and are no measurement.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_RATIO, MOST_MB = 12, 1_000


def ramp(length: int) -> dict[str, object]:
    series = [
        {"time_s": n / 10, "kv_usage": n / 60, "running": n, "waiting": 60 - n, "preemptions": 0}
        for n in range(60)
    ]
    workloads = [{"concurrency": 2**step, "prompt_tokens": 256} for step in range(length)]
    results = [
        {
            "workload": workload,
            "kv_cache_used_peak_bytes": 2 ** (24 + step),
            "preemptions": step // 6,
            "timeline": series,
        }
        for step, workload in enumerate(workloads)
    ]
    return {"workloads": workloads, "workload_results": results} if length else {}


def write_runs(folder: Path, count: int, version: str, workloads: int) -> None:
    source = min((ROOT / "results" / "quickstart").iterdir())
    record, chance = json.loads((source / "record.json").read_text()), random.Random(version)
    record |= ramp(workloads)
    for index in range(count):
        length, batch = 1024 * (1 + index % 10), 1 + index // 10 % 50
        tokens = 128 * (400 - batch - chance.choice([0, 0, 0, 9]))
        settings = {"max_model_len": length, "max_num_seqs": batch}
        figures = {"kv_cache_tokens": tokens, "max_concurrency": tokens / length}
        changed = {
            "id": f"{index:012x}",
            "model": f"org/model-{index // 500}",
            "engine_version": version,
            "settings": record["settings"] | settings,
            "effective_settings": record["effective_settings"] | settings,
            "observed": record["observed"] | figures | {"kv_cache_bytes": 46_080 * tokens},
        }
        run = folder / f"{index:012x}"
        run.mkdir(parents=True)
        (run / "record.json").write_text(json.dumps(record | changed, indent=2))
        for name in ("evidence.json", "samples.csv"):
            (run / name).symlink_to(source / name)


def cost(folder: Path, *args: str) -> tuple[float, float]:
    """Seconds, and peak resident MB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "profiler", *args]
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    assert child.stderr is not None
    errors = child.stderr.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != (args[0] == "compare") or "Traceback" in errors:
        sys.exit(f"kvscope {' '.join(args)} failed: {errors}")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def is_linear(counts: tuple[int, int], workloads: int) -> bool:
    commands = [
        ("report", "new"),
        ("report", "new", "--out", "report.html"),
        ("report", "new", "--out", "runs.csv", *(["--by-workload"] if workloads else [])),
        ("compare", "base", "new"),
        ("compare", "base", "new", "--format", "junit"),
    ]
    holds = True
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(count)) for count in counts]
        for folder in folders:
            write_runs(folder / "base", int(folder.name), "0.34.0", workloads)
            write_runs(folder / "new", int(folder.name), "0.35.0", workloads)
        for args in commands:
            (short, _), (long, megabytes) = (cost(folder, *args) for folder in folders)
            print(
                f"{' '.join(args)}: {long:.1f} s, {long / short:.1f}x (target: {MOST_RATIO}), "
                f"{megabytes:.0f} MB (target: {MOST_MB})"
            )
            holds &= long / short <= MOST_RATIO and megabytes <= MOST_MB
    return holds


def main() -> None:
    verdicts = []
    for counts, workloads in (((1_000, 10_000), 0), ((100, 1_000), 8)):
        print(f"{counts[1]:,} runs against {counts[0]:,}, with {workloads or 1} workloads in each")
        verdicts.append(is_linear(counts, workloads))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()

"""Time 6 configurations under 8 loads with shared starts, against a start for each pair.

The server is the tests' stand-in. The shared side is timed as a whole, on one stand-in GPU. The
other side runs on several, to save 20 minutes, and counts as the sum of its runs' own durations.
That leaves out kvscope's work between them, so it favours that side. It exits 1 on a miss.
"""

import argparse
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

CONFIGURATIONS = {"max_num_seqs": [32, 64, 128], "max_model_len": [512, 1024]}
CONFIGURATION_COUNT = 6
LOADS = [1, 2, 4, 8, 12, 16, 24, 32]
LENGTHS = {"prompt_tokens": 256, "output_tokens": 16}
LEAST_SPEED_UP = 5


def sweep(loads: list[int], gpus: int, start_s: float) -> tuple[list[dict[str, Any]], int, float]:
    """Return the records, the starts that the server itself counted, and the seconds taken."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        nvml = import_module("tests.support.nvml").StandInNvml.create(folder, count=gpus)
        env = nvml.env | {"KVSCOPE_CACHE_DIR": str(folder / "cache")}
        workspace = import_module("tests.support.cli").Workspace(folder, env)
        workspace.scenario(
            sweep=CONFIGURATIONS | {"concurrency": loads},
            workload=LENGTHS,
            env={"STAND_IN_START_S": str(start_s), "STAND_IN_PIDS": str(folder / "starts")},
        )
        started = time.perf_counter()
        records = workspace.run()
        seconds = time.perf_counter() - started
        served = [each["completed"] for record in records for each in record["workload_results"]]
        if served != loads * CONFIGURATION_COUNT:
            sys.exit(f"Not every request was served: {served}")
        return records, len((folder / "starts").read_text().splitlines()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-seconds", type=float, default=30)
    start_s = parser.parse_args().start_seconds
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

    _, starts, shared_s = sweep(LOADS, 1, start_s)
    apart = [record for load in LOADS for record in sweep([load], CONFIGURATION_COUNT, start_s)[0]]
    apart_s = sum(record["duration_s"] for record in apart)
    print(
        f"{starts} starts take {shared_s:.0f} s, and {len(apart)} take {apart_s:.0f} s: "
        f"{apart_s / shared_s:.2f}x (target: {CONFIGURATION_COUNT} starts, {LEAST_SPEED_UP}x)"
    )
    sys.exit(starts != CONFIGURATION_COUNT or apart_s / shared_s < LEAST_SPEED_UP)


if __name__ == "__main__":
    main()

"""Time a sweep on 8 stand-in GPUs against the same sweep on one. It exits 1 on a miss.

The server is the tests' stand-in, so that only kvscope's packing is measured.
"""

import argparse
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

GPUS, RUNS, LEAST_SPEED_UP = 8, 32, 7


def seconds(gpus: int, start_s: float) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        nvml = import_module("tests.support.nvml").StandInNvml.create(folder, count=GPUS)
        env = nvml.env | {"KVSCOPE_CACHE_DIR": str(folder / "cache")}
        workspace = import_module("tests.support.cli").Workspace(folder, env)
        sweep = {"max_num_seqs": list(range(1, RUNS + 1))}
        workspace.scenario(sweep=sweep, env={"STAND_IN_START_S": str(start_s)})
        started = time.perf_counter()
        records = workspace.run("--gpus", ",".join(map(str, range(gpus))))
        if [(each["outcome"], each["warnings"]) for each in records] != [("ok", [])] * RUNS:
            sys.exit(f"Not every run on {gpus} GPUs was clean.")
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-seconds", type=float, default=30)
    start_s = parser.parse_args().start_seconds
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    many, one = (seconds(gpus, start_s) for gpus in (GPUS, 1))
    print(f"{one:.0f} s on 1, {many:.0f} s on {GPUS}: {one / many:.2f}x (target: {LEAST_SPEED_UP})")
    sys.exit(one / many < LEAST_SPEED_UP)


if __name__ == "__main__":
    main()

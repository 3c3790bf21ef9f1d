"""Simulate the published H100 starts of vLLM 0.19, and print how near the KV tokens come.

It exits 1 on a miss. Each model is its built-in config, with no file from the Hub.
"""

import os
import sys
from pathlib import Path

import numpy as np

from profiler.api.arguments import to_stderr
from profiler.core.errors import InputError
from profiler.estimate import load_calibration
from profiler.records.measurement_file import read_measurements
from profiler.runner.simulate import Simulations

PUBLISHED = Path(__file__).resolve().parents[1] / "results" / "published" / "vllm.jsonl"
MOST_MEDIAN, MOST_P90 = 0.001, 0.015


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    errors, starts, alike = [], 0, 0
    with Simulations(to_stderr) as simulations:
        for row in read_measurements(PUBLISHED):
            if isinstance(row, InputError):
                raise row
            if not row.id.startswith("llmd19"):
                continue
            simulated = simulations.predict(row.request, load_calibration(None))
            starts, alike = starts + 1, alike + (simulated.outcome is row.outcome)
            line = f"{row.id}: {row.outcome}, simulated {simulated.outcome}"
            if tokens := row.figures.get("kv_cache_tokens"):
                errors.append(abs((simulated.predicted.kv_cache_tokens or 0) / tokens - 1))
                line += f", KV tokens off by {errors[-1]:.2%}"
            print(line, flush=True)
    median, p90 = np.quantile(errors, [0.5, 0.9])
    print(f"{alike} of {starts} outcomes are alike.")
    print(f"KV tokens of {len(errors)} starts: {median:.2%} / {p90:.2%}, at most {max(errors):.2%}")
    sys.exit(bool(median > MOST_MEDIAN or p90 > MOST_P90))


if __name__ == "__main__":
    main()

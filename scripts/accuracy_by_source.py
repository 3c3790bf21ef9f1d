"""Print the error on vLLM 0.20 and later, with each source of published starts held out in turn.

A source's starts are predicted by constants and margins that were fitted on all the other starts.
With -v, each start gets a line.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from profiler.api.calibration import calibrate
from profiler.core.calibration import Calibration
from profiler.core.prediction import Prediction
from profiler.core.units import GIB
from profiler.estimate import predict, read_request

PUBLISHED = Path(__file__).resolve().parents[1] / "results" / "published" / "vllm.jsonl"
OLDEST = Version("0.20")
Row = dict[str, Any]


def source_of(row: Row) -> str:
    return str(row["source"]).partition("@")[0]


def fitted_on(rows: list[Row]) -> Calibration:
    with tempfile.TemporaryDirectory() as folder:
        starts, out = Path(folder, "starts.jsonl"), Path(folder, "calibration.json")
        starts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return calibrate([starts], out, from_scratch=True).fit.calibration


def errors_of(row: Row, prediction: Prediction) -> dict[str, float]:
    observed, predicted = row["observed"], prediction.predicted
    pairs = {
        "KV tokens": (predicted.kv_cache_tokens, observed.get("kv_cache_tokens", 0)),
        "weights": (predicted.weights_bytes, observed.get("weights_gib", 0) * GIB),
        "graphs": (predicted.cuda_graph_bytes, observed.get("cuda_graph_gib", 0) * GIB),
    }
    return {name: (got or 0) / seen - 1 for name, (got, seen) in pairs.items() if seen}


def main() -> None:
    rows = [json.loads(line) for line in PUBLISHED.read_text().splitlines()]
    recent = [row for row in rows if Version(row["request"]["engine_version"]) >= OLDEST]
    errors: dict[str, list[float]] = defaultdict(list)
    inside, widths = [], []
    for source in dict.fromkeys(map(source_of, recent)):
        calibration = fitted_on([row for row in rows if source_of(row) != source])
        for row in (each for each in recent if source_of(each) == source):
            prediction = predict(read_request(row["request"]), calibration=calibration)
            kind = "complex" if row["group"] == "complex" else "dense"
            found = errors_of(row, prediction)
            for name, error in found.items():
                errors[f"{name}, {kind}"].append(abs(error))
                errors[f"{name}, all"].append(abs(error))
            if tokens := row["observed"].get("kv_cache_tokens"):
                low, high = prediction.interval.get("kv_cache_tokens", (0, 0))
                inside.append(low <= tokens <= high)
                widths.append((high - low) / tokens)
            if "-v" in sys.argv:
                shown = ", ".join(f"{name} {error:+.1%}" for name, error in found.items())
                place = ", outside its interval" if tokens and not inside[-1] else ""
                print(f"{row['id']}: {prediction.outcome}, {shown}{place}", flush=True)
    for name, values in sorted(errors.items()):
        median, p90 = np.quantile(values, [0.5, 0.9])
        print(f"{name}: {median:.2%} / {p90:.2%} ({len(values)} starts)")
    print(f"The 90% intervals hold {np.mean(inside):.0%}; median width {np.median(widths):.1%}.")


if __name__ == "__main__":
    main()

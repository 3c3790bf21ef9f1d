"""Write results/published/vllm.jsonl from a collection of published starts and their logs.

Usage: python scripts/convert_published.py FILE ..., where each FILE has a start on each line and
logs/ beside it. Only figures carry over. The logs and the configs are other people's files, and
stay where they are. Starts in the group `unscored` rest on guesses, and are left out.
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any

from profiler.core.calibration import Calibration, Constant, Setup
from profiler.core.figures import RankFigures
from profiler.core.units import GIB, MIB
from profiler.engines.registry import get_engine
from profiler.engines.vllm.log import VllmLogParser
from profiler.engines.vllm.sizing.budget import evaluate
from profiler.engines.vllm.sizing.constants import CONSTANTS
from profiler.engines.vllm.sizing.defaults import resolve
from profiler.engines.vllm.sizing.formulas import build_formulas
from profiler.estimate import read_request
from profiler.estimate.prediction import architecture_of, gpu_of

TARGET = Path(__file__).resolve().parents[1] / "results" / "published" / "vllm.jsonl"
BARE_ARITHMETIC = Calibration(
    Constant(name, spec.first_guess, Setup("9"), "9", 0, 0)
    for name, spec in CONSTANTS.items()
    if spec.figure == "activation_bytes"
)


def context_gib(log: Path) -> float | None:
    reader = VllmLogParser()
    with gzip.open(log, "rt", errors="replace") as lines:
        for line in lines:
            reader.feed(line)
    sizes = [rank.context_bytes for rank in reader.readings(1).ranks if rank.context_bytes]
    return round(max(sizes) / GIB, 2) if sizes else None


def with_short_capture_sizes(request: dict[str, Any]) -> dict[str, Any]:
    """Name only the largest size where the release's own grid gives the same list."""
    settings = dict(request["settings"])
    sizes = settings.pop("cudagraph_capture_sizes", None)
    if not sizes:
        return request
    short = request | {"settings": settings | {"max_cudagraph_capture_size": max(sizes)}}
    asked = read_request(short)
    resolved = resolve(asked, architecture_of(asked), gpu_of(asked))
    return short if list(resolved.cudagraph_capture_sizes) == sorted(sizes) else request


def may_be_a_first_start(request: dict[str, Any], observed: dict[str, Any]) -> bool:
    """Whether the cache's state is unknown, and the pool left room for a cold compile.

    A prediction takes such a start as cold, so the constants are fitted to it in the same way.
    """
    if "compile_cache" in request or "kv_cache_tokens" not in observed:
        return False
    asked = get_engine("vllm").memory_model.prepare(read_request(request))
    start = build_formulas(asked, architecture_of(asked), gpu_of(asked))
    sizing = evaluate(start, BARE_ARITHMETIC)
    peak = sizing.peak(BARE_ARITHMETIC)
    has_room = sizing.pool and observed["kv_cache_tokens"] <= sizing.pool.logged_tokens
    return bool(peak and peak.label == "cold compile" and has_room)


def is_figure(name: str) -> bool:
    return name.replace("_gib", "_bytes") in RankFigures.__dataclass_fields__


def convert(row: dict[str, Any], folder: Path) -> dict[str, Any]:
    hub_id = row["request"]["model"].removesuffix(".json").replace("--", "/")
    request = row["request"] | {"model": hub_id}
    observed = {name: value for name, value in row["observed"].items() if is_figure(name)}
    if used := row["observed"].get("nvidia_smi_used_mib"):
        observed["device_peak_bytes"] = used * MIB
    if row.get("log") and (context := context_gib(folder / row["log"])):
        observed["context_gib"] = context
    notes = [note.partition(": ")[2] for note in row["notes"] if note.startswith("assumed, ")]
    assumed = notes[0].split(", ") if notes else []
    if may_be_a_first_start(request, observed):
        request, assumed = request | {"compile_cache": "cold"}, [*assumed, "compile_cache"]
    return {
        "id": row["id"],
        "group": row["group"],
        "source": row["source"].removeprefix("github:").partition(":")[0],
        "request": with_short_capture_sizes(request) if row["observed"] else request,
        **({"assumed": assumed} if assumed else {}),
        "outcome": row["outcome"],
        "observed": observed,
    }


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    lines = [
        json.dumps(convert(row, path.parent), separators=(",", ":"))
        for path in map(Path, sys.argv[1:])
        for row in map(json.loads, path.read_text().splitlines())
        if row["group"] != "unscored"
    ]
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

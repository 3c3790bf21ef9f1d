"""Turns the report of a simulated start into a prediction, with the source of each figure."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from profiler.architecture.model_folder import ModelFolder
from profiler.core.diagnosis import FailureDetails
from profiler.core.errors import SimulationError
from profiler.core.figures import Figures, Outcome, Phase, RankFigures
from profiler.core.prediction import KvGroup, Prediction
from profiler.core.readings import Failure, Readings
from profiler.core.request import Request
from profiler.core.units import format_bytes
from profiler.engines.base.log_format import OUT_OF_MEMORY_OUTCOMES
from profiler.engines.base.simulation import Message, Simulation
from profiler.engines.vllm.log import VllmLogParser
from profiler.engines.vllm.probe_answer import read_probe
from profiler.engines.vllm.releases import traits_of
from profiler.engines.vllm.simulation.overheads import Calibrated
from profiler.engines.vllm.simulation.uncertainty import assess, sources_of
from profiler.hardware import Gpu

STEPS = {
    "config": "resolving the settings",
    "load": "loading the model",
    "profile": "profiling the model",
    "kv_allocation": "allocating the KV cache",
    "graph_capture": "capturing CUDA graphs",
    "warmup": "warming up",
}
_LONGEST_ERROR = 500
_NEEDS_FILES = re.compile(r"(?i)tokenizer|processor|does not recognize this architecture")


def read_result(
    request: Request,
    gpu: Gpu,
    folder: ModelFolder,
    calibrated: Calibrated | None,
    report: Message,
    log: Sequence[str],
) -> Simulation:
    """`calibrated` is None if vLLM did not resolve the settings."""
    parser = VllmLogParser()
    for line in log:
        parser.feed(line)
    logged = parser.readings(calibrated.resolved.tensor_parallel_size if calibrated else 1)
    failure = _failure(report, logged.failure, folder)
    resolved = calibrated.summary["settings"] if calibrated else {}
    prediction = Prediction(
        method="simulation",
        outcome=failure.outcome if failure else Outcome.OK,
        reason=failure.message if failure else None,
        predicted=Figures(),
        engine_version=request.engine_version,
        gpu=gpu.name,
        gpu_total_bytes=gpu.total_bytes,
        settings=request.settings.given() | {k: v for k, v in resolved.items() if v is not None},
        warnings=(*folder.warnings, *gpu.caveats),
    )
    if calibrated is None or not report.get("layout"):
        return Simulation(prediction, failure, {})
    answers = json.dumps({"results": [stage["probe"] for stage in report["stages"]]})
    probed = read_probe(answers, traits_of(request.engine_version))
    stages = list(_stage_figures(report, calibrated, probed, logged, failure))
    limiting = next(n for n, stage in enumerate(stages) if stage.rank == probed.limiting_rank)
    width, engines = calibrated.summary["ranks_per_stage"], calibrated.summary["engines"]
    ranks = [stage for _ in range(engines) for stage in stages for _ in range(width)]
    backends = sorted({name for each in report["stages"] for name in each["attention_backends"]})
    prediction = replace(
        prediction,
        predicted=Figures.of(vars(stages[limiting])),
        ranks=tuple(replace(each, rank=rank) for rank, each in enumerate(ranks)),
        settings=prediction.settings
        | {name: report[name] for name in ("max_model_len", "block_size")},
        kv_layout=tuple(KvGroup(**group) for group in report["layout"]["groups"]),
        attention_backends=tuple(backends),
        sources=sources_of(stages[limiting], report["stages"][limiting], calibrated, limiting),
    )
    return Simulation(assess(prediction, calibrated, report), failure, probed.versions)


def _shortened(error: str) -> str:
    """The last sentence often says what to do, and pydantic's details after it say nothing."""
    text, half = " ".join(error.split()).partition(" [type=")[0], _LONGEST_ERROR // 2
    if len(text) <= _LONGEST_ERROR:
        return text
    return f"{text[:half].rpartition(' ')[0]} … {text[-half:].partition(' ')[2]}"


def _failure(report: Message, logged: Failure | None, folder: ModelFolder) -> Failure | None:
    """vLLM's refusal, or the first allocation that did not fit. Any other error is ours."""
    shortages = [each["out_of_memory"] for each in report.get("stages", ())]
    if shortage := next(filter(None, shortages), None):
        phase, tried, free = Phase(shortage["step"]), shortage["tried"], max(shortage["free"], 0)
        return Failure(
            OUT_OF_MEMORY_OUTCOMES[phase],
            f"Out of memory while {STEPS[phase]}: {format_bytes(tried)} more was needed, "
            f"and {format_bytes(free)} was free.",
            phase,
            FailureDetails(allocation_bytes=tried, device_free_bytes=free),
        )
    if "failure" not in report:
        return None
    step, error = report["failure"]["step"], report["failure"]["error"]
    if logged and logged.outcome.is_result:
        return logged
    error = _shortened(error)
    if not folder.has_tokenizer and _NEEDS_FILES.search(error):
        raise SimulationError(
            f"The simulation needs more than the model's config. Give the Hub id, or a folder "
            f"with the model's other files. While {STEPS[step]}, vLLM raised {error}"
        )
    if step == "config" and report["failure"]["is_refusal"]:
        return Failure(Outcome.INVALID_SETTINGS, error, Phase.STARTUP)
    raise SimulationError(
        f"The simulation failed while {STEPS[step]}, so it cannot tell whether this starts on "
        f"a real GPU. vLLM raised {error}"
    )


def _stage_figures(
    report: Message,
    calibrated: Calibrated,
    probed: Readings,
    logged: Readings,
    failure: Failure | None,
) -> Iterator[RankFigures]:
    layout = report["layout"]
    blocks = report["blocks"] if failure is None else _blocks_that_fit(report)
    for index, (rank, added) in enumerate(zip(probed.ranks, calibrated.overheads, strict=True)):
        block_bytes = layout["block_bytes"][index]
        figures: dict[str, Any] = vars(rank) | {
            "cuda_graph_bytes": added["graphs"],
            "kv_block_bytes": block_bytes,
            "kv_cache_blocks": None,
            "kv_cache_bytes": rank.kv_cache_bytes if failure is None else None,
        }
        if blocks > 0:
            figures |= {
                "kv_cache_bytes": figures["kv_cache_bytes"] or blocks * block_bytes,
                "kv_cache_blocks": blocks,
                "max_concurrency": blocks / layout["blocks_per_request"],
            }
        elif failure and failure.outcome is Outcome.NO_MEMORY_FOR_CACHE:
            figures["kv_cache_bytes"] = layout["available_bytes"][index]
        if failure is None:
            figures["kv_cache_tokens"] = logged.shared.get("kv_cache_tokens")
        yield RankFigures.of(figures)


def _blocks_that_fit(report: Message) -> int:
    layout = report["layout"]
    sizes = zip(layout["available_bytes"], layout["block_bytes"], strict=True)
    counts: list[int] = [available // block_bytes for available, block_bytes in sizes]
    counts += [count for count in report["blocks_after_warmup"] if count is not None]
    return min(counts)

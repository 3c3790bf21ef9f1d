"""Observations from results folders and measurement files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler.analysis.fit import observed_room
from profiler.analysis.measurements import read_measurements
from profiler.analysis.observation import Observation
from profiler.architecture import Config, load_config
from profiler.core.errors import InputError, KvscopeError
from profiler.core.figures import Outcome, RankFigures
from profiler.core.record import Record
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.engines.vllm.serve_line import flags_with_effect
from profiler.engines.vllm.sizing.problem import RefusedSettingsError
from profiler.engines.vllm.sizing.solution import solve
from profiler.estimate import load_calibration
from profiler.estimate.prediction import problem_of
from profiler.estimate.run_request import request_of_run
from profiler.store import RunFolder, read_evidence, read_record, read_stored_request, record_files

_LARGEST_GAP_BYTES = 5 * GIB
_LARGEST_GAP_SHARE = 0.12


@dataclass
class Sources:
    observations: list[Observation] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


def read_sources(paths: Iterable[Path]) -> Sources:
    sources = Sources()
    for path in dict.fromkeys(paths):
        is_results = path.is_dir() or path.name == "record.json" or not path.exists()
        if is_results:
            found = [_from_record(RunFolder(file.parent)) for file in record_files(path)]
        else:
            found = list(_from_measurements(path))
        for each in found:
            if isinstance(each, str):
                sources.left_out[each] += 1
            else:
                sources.observations.append(each)
    if not sources.observations:
        reasons = "".join(f" {count} left out: {why}" for why, count in sources.left_out.items())
        raise InputError(
            f"There is nothing to calibrate on.{reasons} Measure on a GPU with "
            "`kvscope init gpu-calibrate` and `kvscope run`."
        )
    return sources


def _why_unfit(request: Request) -> str | None:
    if request.engine != "vllm":
        return "only vLLM has fitted constants."
    if request.on_cpu:
        return "a CPU has no fitted constants."
    if request.engine_version is None:
        return "the engine's version is not given."
    effects = flags_with_effect(request.extra_args)
    return next((f"{flag} is not modelled." for flag, effect in effects if effect != "none"), None)


def _observe(
    name: str, request: Request, config: Config | None, outcome: Outcome, figures: dict[str, Any]
) -> Observation | str:
    if reason := _why_unfit(request):
        return reason
    if not figures.keys() - {"rank"}:
        return "no figure was measured."
    try:
        problem = problem_of(request, config)
    except RefusedSettingsError:
        return "the model takes the settings for invalid."
    except KvscopeError as error:
        return str(error)
    if not problem.model.is_exact:
        return f"the structure of {problem.model.name} is only guessed."
    ranked = RankFigures.of({"rank": 0} | figures)
    if ranked.rank >= request.settings.device_count or ranked.rank < 0:
        return "the figures are of a rank that the settings do not have."
    observation = Observation(name, problem, outcome, ranked, "rank" in figures)
    if _is_implausible(observation):
        return "the pool is far from what the settings allow; check them, and the figures' units."
    return observation


def _is_implausible(observation: Observation) -> bool:
    """No constant explains such a gap, and fitting one to it would spoil other predictions."""
    stage = solve(observation.problem, load_calibration()).limiting_stage
    room = observed_room(observation, stage.problem.block_bytes)
    if room is None or stage.budget_bytes is None:
        return False
    limit = max(_LARGEST_GAP_BYTES, _LARGEST_GAP_SHARE * stage.budget_bytes)
    is_overridden = observation.problem.request.settings.num_gpu_blocks_override is not None
    return not is_overridden and abs(room - stage.available_bytes) > limit


def _from_record(folder: RunFolder) -> Observation | str:
    record = read_record(folder.record)
    if record.was_shared:
        return "someone else was using the GPU."
    request = _request_of(record, folder)
    if isinstance(request, str):
        return request
    config = load_config(str(folder.model_config)) if folder.model_config.exists() else None
    return _observe(record.id, request, config, record.outcome, _limiting_figures(record))


def _request_of(record: Record, folder: RunFolder) -> Request | str:
    if record.made_by != "run":
        if not folder.request.exists():
            return f"it has no prediction; {record.made_by} it again with --model and --gpu."
        if record.assumed_settings:
            return (
                f"it does not show {', '.join(record.assumed_settings)}; {record.made_by} it "
                "again, and supply that with --set, --gpu, --model or --engine-version."
            )
        return read_stored_request(folder.request)
    if not folder.evidence.exists():
        return "its evidence.json is missing."
    evidence = read_evidence(folder.evidence)
    return request_of_run(
        evidence.spec,
        evidence.launched_settings,
        record.engine_version,
        evidence.machine,
        evidence.env,
        record.compile_cache,
    )


def _limiting_figures(record: Record) -> dict[str, Any]:
    limiting = next((each for each in record.ranks if each.rank == record.limiting_rank), None)
    return (limiting or record.observed).known()


def _from_measurements(path: Path) -> Iterator[Observation | str]:
    for row in read_measurements(path):
        if isinstance(row, InputError):
            raise row
        yield _observe(row.id, row.request, None, row.outcome, row.figures)

"""Observations from results folders and measurement files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler.analysis.measurements import read_measurements
from profiler.architecture import Config, load_config
from profiler.core.errors import InputError, KvscopeError
from profiler.core.figures import Outcome, RankFigures
from profiler.core.record import Record
from profiler.core.request import Request
from profiler.engines.base.calibration import Observation
from profiler.engines.registry import all_engines, get_engine
from profiler.estimate import load_calibration
from profiler.estimate.prediction import architecture_of, gpu_of, request_of_run
from profiler.store import RunFolder, read_evidence, read_record, read_stored_request, record_files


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


def _observe(
    request: Request, config: Config | None, outcome: Outcome, figures: dict[str, Any]
) -> Observation | str:
    """The observation, or the reason that this start cannot be used."""
    engine = get_engine(request.engine)
    if engine.calibrator is None:
        fitted = " and ".join(each.title for each in all_engines() if each.calibrator)
        return f"only {fitted} has fitted constants."
    if reason := engine.calibrator.why_unusable(request):
        return reason
    if not figures.keys() - {"rank"}:
        return "no figure was measured."
    ranked = RankFigures.of({"rank": 0} | figures)
    try:
        request = engine.memory_model.prepare(request)
        gpu, model = gpu_of(request), architecture_of(request, config)
        if not model.is_exact:
            return f"the structure of {model.name} is only guessed."
        if not 0 <= ranked.rank < request.settings.device_count:
            return "the figures are of a rank that the settings do not have."
        return engine.calibrator.observe(
            request, model, gpu, outcome, ranked, "rank" in figures, load_calibration()
        )
    except KvscopeError as error:
        return str(error)


def _from_record(folder: RunFolder) -> Observation | str:
    record = read_record(folder.record)
    if record.was_shared:
        return "someone else was using the GPU."
    request = _request_of(record, folder)
    if isinstance(request, str):
        return request
    config = load_config(str(folder.model_config)) if folder.model_config.exists() else None
    return _observe(request, config, record.outcome, _limiting_figures(record))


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
        yield _observe(row.request, None, row.outcome, row.figures)

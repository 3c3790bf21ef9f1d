"""Chooses the measured starts that the constants can be fitted to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from profiler.core.errors import InputError, KvscopeError
from profiler.core.figures import RankFigures
from profiler.core.record import MeasuredStart
from profiler.engines.base.calibration import Observation
from profiler.engines.registry import all_engines, get_engine
from profiler.estimate import load_calibration
from profiler.estimate.prediction import architecture_of, gpu_of


@dataclass
class Dataset:
    observations: list[Observation] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)


def build_dataset(starts: Iterable[MeasuredStart | str]) -> Dataset:
    """A text among `starts` is the reason why a stored start cannot be used."""
    dataset = Dataset()
    for start in starts:
        found = start if isinstance(start, str) else _observe(start)
        if isinstance(found, str):
            dataset.left_out[found] += 1
        else:
            dataset.observations.append(found)
    if not dataset.observations:
        reasons = "".join(f" {count} left out: {why}" for why, count in dataset.left_out.items())
        raise InputError(
            f"There is nothing to calibrate on.{reasons} Measure on a GPU with "
            "`kvscope init gpu-calibrate` and `kvscope run`."
        )
    return dataset


def _observe(start: MeasuredStart) -> Observation | str:
    """The observation, or the reason that this start cannot be used."""
    record, request, config, figures = start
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
            request, model, gpu, record.outcome, ranked, "rank" in figures, load_calibration()
        )
    except KvscopeError as error:
        return str(error)

"""Chooses the measured starts that the constants can be fitted to."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler.architecture.drafter_config import downloads
from profiler.core.errors import InputError, KvscopeError
from profiler.core.figures import RankFigures
from profiler.core.prediction import RiskKind
from profiler.core.record import IncompleteStart, MeasuredStart, Record
from profiler.core.units import counted
from profiler.engines.base.calibration import OTHER_PROCESSES, Calibrator, Observation
from profiler.engines.registry import all_engines, get_engine
from profiler.estimate.calibration_file import shipped_calibration
from profiler.estimate.prediction import architecture_of, gpu_of, predict

_OVERHEADS = {
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "cuda_graph_estimate_bytes",
}
_POOL = {"kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens"}
_CONFIRMED_BY_THE_WEIGHTS = ("model", "tensor_parallel_size")
_SAME_WEIGHTS_SHARE = 0.05
_NOTHING_TO_FIT = "it shows no figure that a constant can be fitted to."
_CACHE = "compile_cache"
_OPTIONS = {"gpu": "--gpu", "engine_version": "--engine-version", _CACHE: "--compile-cache"}
_NAMES = {
    "gpu": "the GPU",
    "engine_version": "the release",
    "model": "the model's config",
    _CACHE: "the state of the compile cache",
}
_LACKS_AN_INPUT = "an input is missing."


class _Used(NamedTuple):
    observation: Observation
    wanted: tuple[str, ...] = ()
    """The settings with which more of its figures could be used."""


class _Lacks(NamedTuple):
    """Why a start is left out, where options can mend that."""

    record: Record
    names: tuple[str, ...]
    enough_alone: tuple[str, ...] = ()
    may_be_fetched: bool = False

    def option(self, name: str) -> str:
        if name != "model":
            return _option(name)
        if self.may_be_fetched:
            return "--fetch-configs"
        return "--model" if self.record.model == "unknown" else f"--model for {self.record.model}"


@dataclass
class Dataset:
    observations: list[Observation] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    lacking: Counter[str] = field(default_factory=Counter)
    """For each input, how many of the runs that were left out do not show it."""
    used_in_part: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """By the settings that they do not show."""
    admitted_by: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """How many more runs each set of options could admit."""

    def best_options(self) -> tuple[tuple[str, ...], int] | None:
        """The one option that admits the most runs, or several where no single one admits any."""
        return max(
            self.admitted_by.items(), key=lambda each: (len(each[0]) == 1, each[1]), default=None
        )

    def messages(self) -> Iterator[str]:
        """What to do comes first."""
        if best := self.best_options():
            options, count = best
            yield f"To admit up to {counted(count, 'more run')}, add {_listed(options)}."
        lacking = [f"{_NAMES.get(name, name)} in {n}" for name, n in self.lacking.most_common()]
        for reason, count in self.left_out.most_common():
            why = (
                f"it lacks an input ({', '.join(lacking)})."
                if reason == _LACKS_AN_INPUT
                else reason
            )
            yield f"Left out {counted(count, 'run')}: {why}"
        for names, count in self.used_in_part.most_common():
            yield (
                f"Used only some figures of {counted(count, 'run')}. For the others, add "
                f"{_listed([_option(name) for name in names])}."
            )


def build_dataset(starts: Iterable[MeasuredStart | IncompleteStart | str]) -> Dataset:
    """A text among `starts` is the reason why a stored start cannot be used."""
    dataset, seen = Dataset(), set()
    for start in starts:
        if not isinstance(start, str) and start.record.origin:
            if start.record.id in seen:  # a log, and the record that was imported from it
                dataset.left_out["the same start was given twice."] += 1
                continue
            seen.add(start.record.id)
        found = start if isinstance(start, str) else _choose(start)
        if isinstance(found, str):
            dataset.left_out[found] += 1
        elif isinstance(found, _Lacks):
            dataset.left_out[_LACKS_AN_INPUT] += 1
            dataset.lacking.update(found.names)
            for enough in {found.names, *((name,) for name in found.enough_alone)}:
                dataset.admitted_by[tuple(map(found.option, enough))] += 1
        else:
            dataset.observations.append(found.observation)
            dataset.used_in_part.update([found.wanted] if found.wanted else [])
    if not dataset.observations:
        measure = "Measure on a GPU with `kvscope init gpu-calibrate` and `kvscope run`."
        lines = [*dataset.messages(), *([] if dataset.admitted_by else [measure])]
        raise InputError("There is nothing to calibrate on. " + "\n".join(lines))
    return dataset


def _option(name: str) -> str:
    return _OPTIONS.get(name, f"--set {name}=VALUE")


def _listed(words: Collection[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def _choose(start: MeasuredStart | IncompleteStart) -> _Used | _Lacks | str:
    record = start.record
    calibrator = get_engine(record.engine).calibrator
    if calibrator is None:
        fitted = " and ".join(each.title for each in all_engines() if each.calibrator)
        return f"only {fitted} has fitted constants."
    if record.on_cpu:
        return "a CPU has no fitted constants."
    if record.backend not in (None, "cuda"):
        return f"{record.backend} devices are not modelled."
    shown = record.observed.known().keys()
    if record.origin and not shown & (_OVERHEADS | _POOL):
        return _NOTHING_TO_FIT
    if isinstance(start, IncompleteStart):
        # The pool depends on every setting, so a start that shows nothing else needs them all.
        needed = () if shown & _OVERHEADS else start.unshown
        names = tuple(dict.fromkeys((*start.missing, *needed)))
        return _Lacks(record, names, may_be_fetched=start.may_be_fetched)
    try:
        with downloads(are_allowed=record.origin is None):
            return _observe(start, calibrator)
    except KvscopeError as error:
        return str(error)


def _observe(start: MeasuredStart, calibrator: Calibrator) -> _Used | _Lacks | str:
    request = get_engine(start.request.engine).memory_model.prepare(start.request)
    if reason := calibrator.why_unusable(request):
        return reason
    if not start.figures.keys() - {"rank"}:
        return "no figure was measured."
    ranked = RankFigures.of({"rank": 0} | start.figures)
    gpu, model = gpu_of(request), architecture_of(request, start.config)
    if not model.is_exact:
        return f"the structure of {model.name} is only guessed."
    if not 0 <= ranked.rank < request.settings.device_count:
        return "the figures are of a rank that the settings do not have."

    unshown = start.unshown
    if start.record.origin:
        unshown += (OTHER_PROCESSES,)
        if predict(request, start.config).risk(RiskKind.UNMODELLED_MEMORY):
            return "its prediction leaves out something that takes memory."

    def observe(given: Collection[str]) -> Observation:
        """As if the settings in `given` were known to be at their defaults."""
        return calibrator.observe(
            request.replace(compile_cache="cold") if _CACHE in given else request,
            model,
            gpu,
            start.record.outcome,
            ranked,
            "rank" in start.figures,
            shipped_calibration(),
            [name for name in unshown if name not in (*given, *_CONFIRMED_BY_THE_WEIGHTS)],
        )

    return _despite_its_gaps(start, observe) if start.record.origin else _Used(observe(()))


def _despite_its_gaps(
    start: MeasuredStart, observe: Callable[[Collection[str]], Observation]
) -> _Used | _Lacks | str:
    shipped = shipped_calibration()

    def figures_with(*given: str) -> set[str]:
        try:
            return observe(given).fitted_figures(shipped)
        except InputError:  # the pool contradicts the defaults, so it turns on these settings
            return _POOL

    observation = observe(())
    fitted = observation.fitted_figures(shipped)
    doubted = [name for name in start.unshown if name in _CONFIRMED_BY_THE_WEIGHTS]
    gaps = [name for name in start.unshown if name not in doubted]
    if start.request.compile_cache is None and figures_with(*gaps, _CACHE) != figures_with(*gaps):
        gaps.append(_CACHE)
    wanted = tuple(gaps) if gaps and figures_with(*gaps) != fitted else ()
    weights = observation.score(shipped).figures.get("weights_bytes")
    if doubted and weights is None:
        return _Lacks(start.record, (*doubted, *(() if fitted else wanted)))
    if doubted and weights and abs(weights[1] / weights[0] - 1) > _SAME_WEIGHTS_SHARE:
        return f"its weights do not confirm what was assumed for {_listed(doubted)}."
    if fitted:
        return _Used(observation, wanted)
    if not wanted:
        return _NOTHING_TO_FIT
    return _Lacks(start.record, wanted, tuple(filter(figures_with, wanted)))

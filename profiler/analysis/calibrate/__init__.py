"""Fits constants, and measures by held-out error how far they can be trusted."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median

from profiler.analysis.calibrate.fit import (
    constant_from,
    fit,
    scoped,
    unknown_of,
    with_first_guesses,
)
from profiler.core.calibration import Calibration, Constant, Setup
from profiler.core.figures import Outcome
from profiler.core.units import MIB
from profiler.engines.base.calibration import FEWEST_MODELS, MARGIN_FIGURES, Observation, Scored
from profiler.estimate.rules import kv_rule, parameter_rule

SCORED_FIGURES = (
    "kv_cache_tokens",
    "weights_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
)
_SETUP_SCOPE = ("version", "budget_rule", "gpu", "compute_capability")
_ANYWHERE = Setup("")
_FEWEST_SETUPS_FOR_A_MARGIN = 2
_SMALLEST_MARGIN_BYTES = 20 * MIB
"""Logs round each of several figures to 0.01 GiB."""

Scores = list[tuple[Observation, Scored]]


@dataclass(frozen=True)
class Error:
    """Absolute relative error."""

    runs: int
    median: float
    p90: float


@dataclass(frozen=True)
class Undetermined:
    name: str
    setups: tuple[str, ...]
    needs: str


@dataclass(frozen=True)
class Calibrated:
    calibration: Calibration
    errors: dict[str, dict[str, Error]]
    """By figure, then `before`, `after` and `held_out`."""
    undetermined: tuple[Undetermined, ...]
    held_out: Scores


def calibrate(observations: Sequence[Observation], base: Calibration) -> Calibrated:
    fitted = fit(observations, base)
    after = [(each, each.score(fitted.over(base))) for each in observations]
    by_model = _held_out(observations, base, lambda each: each.shape)
    stages = {
        "before": [(each, each.score(base)) for each in observations if base.constants],
        "after": after,
        "held_out": by_model,
    }
    errors = {
        figure: {
            name: error for name, scores in stages.items() if (error := error_of(scores, figure))
        }
        for figure in SCORED_FIGURES
    }
    guessed = {each for each in observations if each.rests_on_a_guess(fitted.over(base))}

    def certain(scores: Scores) -> Scores:
        return [pair for pair in scores if pair[0] not in guessed]

    constants = [
        *_tied_to_their_gpus(fitted, observations, base),
        *_rule_factors(after),
        *_margins(certain(by_model)),
    ]
    # A few set-ups say less about other set-ups than the shipped margins do.
    if not base.constants:
        by_setup = _held_out(observations, base, _setup_of)
        constants += _transfer_margins(certain(by_setup), by_model)
    return Calibrated(
        Calibration(constants),
        {figure: found for figure, found in errors.items() if found},
        _undetermined(observations, fitted),
        by_model,
    )


def _tied_to_their_gpus(
    fitted: Calibration, observations: Sequence[Observation], base: Calibration
) -> Iterator[Constant]:
    """A few runs on one card must not displace, on other cards, what hundreds have shown."""
    gpus = {(each.setup.gpu, each.setup.compute_capability): None for each in observations}
    for constant in fitted.constants:
        if constant.setup.gpu or not base.constants:
            yield constant
            continue
        for gpu, capability in gpus:
            yield constant._replace(
                setup=constant.setup._replace(gpu=gpu, compute_capability=capability)
            )


def _setup_of(observation: Observation) -> Setup:
    return scoped(observation.setup, _SETUP_SCOPE)


def _held_out(
    observations: Sequence[Observation], base: Calibration, key: Callable[[Observation], Hashable]
) -> Scores:
    """Each observation, scores with constants that no observation of its `key` had a part in."""
    keys = dict.fromkeys(map(key, observations))
    if len(keys) < 2:
        return []
    scores: Scores = []
    for left_out in keys:
        others = [each for each in observations if key(each) != left_out]
        calibration = fit(others, base).over(with_first_guesses(base, observations[0].constants))
        scores += [
            (each, each.score(calibration)) for each in observations if key(each) == left_out
        ]
    return scores


def _p90(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[ceil(0.9 * len(ordered)) - 1]


def _pairs(scores: Scores, figure: str) -> Iterator[tuple[Observation, float, float]]:
    """Observed and predicted, wherever the figure was observed."""
    for observation, scored in scores:
        if figure in scored.figures:
            yield observation, *scored.figures[figure]


def error_of(scores: Scores, figure: str) -> Error | None:
    errors = [abs(predicted / seen - 1) for _, seen, predicted in _pairs(scores, figure)]
    return Error(len(errors), round(median(errors), 5), round(_p90(errors), 5)) if errors else None


def _residuals(scores: Scores, figure: str) -> dict[Setup, list[tuple[Observation, float]]]:
    by_setup = defaultdict(list)
    for observation, seen, predicted in _pairs(scores, figure):
        by_setup[_setup_of(observation)].append((observation, abs(predicted - seen)))
    return by_setup


def _margin(name: str, setup: Setup, residuals: Sequence[tuple[Observation, float]]) -> Constant:
    size = max(_p90(residual for _, residual in residuals), _SMALLEST_MARGIN_BYTES)
    return constant_from(name, size, setup, [observation for observation, _ in residuals])


def _margins(by_model: Scores) -> Iterator[Constant]:
    for figure in MARGIN_FIGURES:
        for setup, residuals in _residuals(by_model, figure).items():
            if len({each.shape for each, _ in residuals}) >= FEWEST_MODELS:
                yield _margin(f"margin.{figure}", setup, residuals)


def _transfer_margins(by_setup: Scores, by_model: Scores) -> Iterator[Constant]:
    rules = Counter(setup.budget_rule for setup in {_setup_of(each) for each, _ in by_setup})
    # Every budget rule with data has a set-up to borrow from, so one that is alone says nothing.
    by_setup = [pair for pair in by_setup if rules[pair[0].setup.budget_rule] > 1]
    for figure in MARGIN_FIGURES:
        by_name: dict[str, Scores] = defaultdict(list)
        for pair in by_setup:
            by_name[pair[0].transfer_margin(figure)].append(pair)
        for name, alike in by_name.items():
            # Every set-up counts once, however many of its starts were published.
            by_setup_errors = [
                (residuals[0][0], _p90(residual for _, residual in residuals))
                for residuals in _residuals(alike, figure).values()
            ]
            if len(by_setup_errors) >= _FEWEST_SETUPS_FOR_A_MARGIN:
                yield _margin(name, _ANYWHERE, by_setup_errors)
    if error := error_of(by_model, "activation_bytes"):
        support = [observation for observation, _ in by_model]
        yield constant_from("relative_margin.activation_bytes", error.p90, _ANYWHERE, support)


def _rule_factors(scores: Scores) -> Iterator[Constant]:
    """The overhead factors with which each rule would be right half the time."""
    started = [pair for pair in scores if pair[0].outcome is Outcome.OK]
    ratios: dict[str, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
    for observation, scored in started:
        need = scored.need
        bare = {
            "parameter_rule_factor": parameter_rule(need.parameters, need.bits, 1),
            "kv_rule_factor": kv_rule(need.parameters, need.bits, need.linear_kv_bytes, 1),
        }
        for name, size in bare.items():
            ratios[name][observation.shape].append(need.device_bytes / size)
    for name, by_shape in ratios.items():
        factor = median(map(median, by_shape.values()))
        yield constant_from(name, factor, _ANYWHERE, [observation for observation, _ in started])


def _undetermined(
    observations: Sequence[Observation], fitted: Calibration
) -> tuple[Undetermined, ...]:
    specs = observations[0].constants
    determined = {
        unknown_of(each.name, each.setup, specs) for each in fitted.constants if not each.is_scaled
    }
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for observation in observations:
        setup = observation.setup
        for name in observation.constants_used:
            if unknown_of(name, setup, specs) not in determined:
                layout = f" with {setup.layout}" if "layout" in specs[name].scope else ""
                missing[name][f"{setup.version} on {setup.gpu}{layout}"] = None
    return tuple(
        Undetermined(name, tuple(missing[name]), spec.needs)
        for name, spec in specs.items()
        if name in missing
    )

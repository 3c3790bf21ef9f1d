"""Fits the constants of the formulas to observations, by robust least squares."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from statistics import median

import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

from profiler.core.calibration import Calibration, Constant, ConstantSpec, Linear, Setup
from profiler.core.units import GIB
from profiler.engines.base.calibration import Observation

_SMALLEST_SCALE_BYTES = GIB / 4
_SIGNIFICANT_DIGITS = 5

Specs = Mapping[str, ConstantSpec]
Unknown = tuple[str, Setup]
"""A constant's name, and the set-up that it is for."""
Array = NDArray[np.float64]

_LEAST_NEW_DIRECTION = 0.15
"""A column counts only if this share of it cannot be made from the columns before it."""
_FULL_WEIGHT_RESIDUAL = 0.01
_ROUNDS = 20


@dataclass(frozen=True)
class _Equation:
    observation: Observation
    formula: Linear
    size_bytes: float


def fit(observations: Sequence[Observation], base: Calibration) -> Calibration:
    """The constants that the observations determine. The others are taken from `base`."""
    specs = observations[0].constants
    fallback = with_first_guesses(base, specs)
    fitted: dict[str, list[Constant]] = {}
    current = fallback
    for figure, passes in observations[0].passes.items():
        fit_figure = _fit_graphs if figure.startswith("cuda_graph") else _fit_figure
        for _ in range(passes):
            fitted[figure] = fit_figure(
                list(_equations(observations, figure, current)), current, specs
            )
            current = Calibration(each for some in fitted.values() for each in some).over(fallback)
    return Calibration(each for some in fitted.values() for each in some)


def with_first_guesses(base: Calibration, specs: Specs) -> Calibration:
    known = {each.name for each in base.constants}
    # A guess has no set-up, and must lose to a fitted constant at any distance.
    return base.over(
        Calibration(
            Constant(name, spec.first_guess, Setup("9"), "9", 0, 0)
            for name, spec in specs.items()
            if name not in known
        )
    )


def unknown_of(name: str, setup: Setup, specs: Specs) -> Unknown:
    return name, scoped(setup, specs[name].scope)


@cache
def scoped(setup: Setup, scope: tuple[str, ...]) -> Setup:
    return Setup("")._replace(**{name: getattr(setup, name) for name in scope})


def constant_from(
    name: str, value: float, setup: Setup, support: Sequence[Observation]
) -> Constant:
    versions = sorted(
        {each.setup.version for each in support},
        key=lambda each: Version(Version(each).base_version),
    )
    return Constant(
        name=name,
        value=float(f"{value:.{_SIGNIFICANT_DIGITS}g}"),
        setup=setup._replace(version=versions[0]),
        last_version=versions[-1],
        runs=len(support),
        models=len({each.shape for each in support}),
    )


def _equations(
    observations: Sequence[Observation], figure: str, current: Calibration
) -> Iterator[_Equation]:
    for each in observations:
        if equation := each.equation(figure, current):
            yield _Equation(each, *equation)


def _fit_graphs(
    equations: Sequence[_Equation], current: Calibration, specs: Specs
) -> list[Constant]:
    """A constant that all set-ups share is what its runs leave over, after the others' fit."""
    by_shared = defaultdict(list)
    for each in equations:
        shared = (name for name in each.formula.fitted if not specs[name].scope)
        by_shared[next(shared, None)].append(each)
    constants = _fit_graphs_by_setup(by_shared.pop(None, []), current, specs)
    nearest = Calibration(constants).over(current)
    for name, own in by_shared.items():
        assert name is not None
        value = _median_of_models(
            (each, each.size_bytes - _without(name, each).evaluate(nearest, each.observation.setup))
            for each in own
        )
        support = [each.observation for each in own]
        constants.append(constant_from(name, max(value, 0), Setup(""), support))
    return constants


def _without(name: str, equation: _Equation) -> Linear:
    formula = equation.formula
    return formula._replace(fitted={k: v for k, v in formula.fitted.items() if k != name})


def _median_of_models(values: Iterable[tuple[_Equation, float]]) -> float:
    """A model counts once, however many of its starts there are."""
    by_model = defaultdict(list)
    for equation, value in values:
        by_model[equation.observation.shape].append(value)
    return median(map(median, by_model.values()))


def _fit_graphs_by_setup(
    equations: Sequence[_Equation], current: Calibration, specs: Specs
) -> list[Constant]:
    """Where a set-up has too few runs for its constants, those of the nearest one are scaled."""
    by_setup = defaultdict(list)
    for equation in equations:
        _, setup = unknown_of(
            next(iter(equation.formula.fitted)), equation.observation.setup, specs
        )
        by_setup[setup].append(equation)
    constants, sparse = [], {}
    for setup, own in by_setup.items():
        fitted = _fit_figure(own, current, specs)
        if len(fitted) == len(own[0].formula.fitted):
            constants += fitted
        else:
            sparse[setup] = own
    nearest = Calibration(constants).over(current)
    for setup, own in sparse.items():
        # NCCL may add to the graphs of a parallel start, which says nothing about the others.
        alone = [each for each in own if not each.observation.setup.layout]
        factor = _median_of_models(
            (each, each.size_bytes / max(each.formula.evaluate(nearest, setup), 1))
            for each in alone or own
        )
        if factor <= 0:  # a size that was inferred from the pool's can come out so
            continue
        support = [each.observation for each in own]
        constants += [
            constant_from(name, factor * nearest.value(name, setup), setup, support)._replace(
                is_scaled=True
            )
            for name in own[0].formula.fitted
        ]
    return constants


def _fit_figure(
    equations: Sequence[_Equation], current: Calibration, specs: Specs
) -> list[Constant]:
    support: dict[Unknown, list[int]] = defaultdict(list)
    for row, equation in enumerate(equations):
        for name in equation.formula.fitted:
            support[unknown_of(name, equation.observation.setup, specs)].append(row)
    if not support:
        return []
    preference = list(specs)
    unknowns = sorted(support, key=lambda each: (preference.index(each[0]), repr(each[1])))

    matrix = np.zeros((len(equations), len(unknowns)))
    fallbacks = np.zeros_like(matrix)
    for column, unknown in enumerate(unknowns):
        for row in support[unknown]:
            matrix[row, column] = prod(equations[row].formula.fitted[unknown[0]])
            fallbacks[row, column] = current.value(unknown[0], equations[row].observation.setup)
    sizes = np.array([each.size_bytes for each in equations], dtype=float)
    target = sizes - [each.formula.exact_bytes for each in equations]
    # Between absolute and relative error: large batches count for more, but one cannot decide.
    scale = np.sqrt(np.maximum(sizes, _SMALLEST_SCALE_BYTES) * GIB)
    # A start that was repeated many times is still one point.
    repeats = Counter(row.tobytes() for row in matrix)
    weights = np.array([1 / repeats[row.tobytes()] for row in matrix])

    relative = matrix / scale[:, None]
    points = [round(weights[support[unknown]].sum()) for unknown in unknowns]
    refused: set[int] = set()
    while True:
        candidates = _supported(unknowns, points, refused)
        chosen = independent_columns(relative * np.sqrt(weights)[:, None], candidates)
        rest = (np.delete(matrix, chosen, axis=1) * np.delete(fallbacks, chosen, axis=1)).sum(
            axis=1
        )
        values = robust_fit(relative[:, chosen], (target - rest) / scale, weights)
        negative = [
            column
            for column, value in zip(chosen, values, strict=True)
            if value < 0 and not specs[unknowns[column][0]].may_be_negative
        ]
        if not negative:
            break
        refused.add(negative[-1])
    return [
        constant_from(
            name, value, setup, [equations[row].observation for row in support[name, setup]]
        )
        for (name, setup), value in zip(
            (unknowns[column] for column in chosen), values, strict=True
        )
    ]


def _supported(unknowns: Sequence[Unknown], points: Sequence[int], refused: set[int]) -> list[int]:
    """A set-up needs two points for each constant of its own, or they would fit any noise."""
    taken: Counter[Setup] = Counter()
    columns = []
    for column, (_, setup) in enumerate(unknowns):
        if column in refused:
            continue
        if not (setup.gpu and taken[setup]) or points[column] >= 2 * (taken[setup] + 1):
            taken[setup] += 1
            columns.append(column)
    return columns


def independent_columns(matrix: Array, candidates: Sequence[int]) -> list[int]:
    chosen: list[int] = []
    basis = np.zeros((len(matrix), 0))
    for index in candidates:
        column = matrix[:, index]
        rest = column - basis @ (basis.T @ column)
        if np.linalg.norm(rest) > _LEAST_NEW_DIRECTION * np.linalg.norm(column):
            chosen.append(index)
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return chosen


def robust_fit(matrix: Array, target: Array, weights: Array) -> Array:
    """Huber's estimate: nearly a median, so that one odd start does not move a constant."""
    scale = np.linalg.norm(matrix, axis=0)
    scaled, robust_weights = matrix / scale, weights
    solution = np.zeros(matrix.shape[1])
    for _ in range(_ROUNDS):
        weighted = scaled.T * robust_weights
        solution = np.linalg.solve(weighted @ scaled, weighted @ target)
        residuals = np.abs(scaled @ solution - target)
        robust_weights = weights / np.maximum(residuals / _FULL_WEIGHT_RESIDUAL, 1)
    result: Array = solution / scale
    return result

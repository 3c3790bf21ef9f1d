"""Robust least squares that leaves out what the data cannot determine."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LEAST_NEW_DIRECTION = 0.15
"""A column counts only if this share of it cannot be made from the columns before it."""
_FULL_WEIGHT_RESIDUAL = 0.01
_ROUNDS = 20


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
    scaled, trust = matrix / scale, weights
    solution = np.zeros(matrix.shape[1])
    for _ in range(_ROUNDS):
        weighted = scaled.T * trust
        solution = np.linalg.solve(weighted @ scaled, weighted @ target)
        residuals = np.abs(scaled @ solution - target)
        trust = weights / np.maximum(residuals / _FULL_WEIGHT_RESIDUAL, 1)
    result: Array = solution / scale
    return result

"""How much worse a figure may get before a gate fails."""

from collections.abc import Mapping
from typing import NamedTuple

from profiler.core.errors import did_you_mean, sentence
from profiler.core.figures import FIGURE_NAMES
from profiler.core.units import parse_bytes, parse_count, parse_fraction

CAPACITY = "kv_cache_tokens"
HIGHER_IS_BETTER = (
    CAPACITY,
    "kv_cache_bytes",
    "kv_cache_blocks",
    "max_concurrency",
    "budget_bytes",
)
FIGURE_SPELLINGS = {
    **{name.removesuffix("_bytes"): name for name in FIGURE_NAMES},
    **{name: name for name in FIGURE_NAMES},
    "capacity": CAPACITY,
    "bytes_per_token": "kv_bytes_per_token",
}


class Threshold(NamedTuple):
    amount: float
    is_relative: bool
    text: str
    """As the user wrote it."""

    def allowance(self, base: float) -> float:
        return self.amount * abs(base) if self.is_relative else self.amount


def figure_named(key: str) -> str:
    """Raises ValueError."""
    name = key.strip().lower().replace("-", "_")
    if name not in FIGURE_SPELLINGS:
        raise ValueError(f"{key[:60]!r} is not a figure. {did_you_mean(name, FIGURE_NAMES)}")
    return FIGURE_SPELLINGS[name]


def parse_threshold(figure: str, value: object) -> Threshold:
    """Read `1%`, or an amount in the figure's own unit. Raises ValueError."""
    text = str(value).strip()
    is_size = "bytes" in figure
    try:
        if text.endswith("%") or figure == "max_concurrency":
            amount = parse_fraction(text)
        else:
            amount = parse_bytes(text) if is_size else parse_count(text)
    except ValueError:
        amount = -1
    if amount < 0:
        example = "a size such as 256MiB" if is_size else "an amount such as 500"
        raise ValueError(f"expected a share such as 1%, or {example}; got {text[:60]!r}")
    return Threshold(amount, text.endswith("%"), text)


def parse_thresholds(given: Mapping[str, object]) -> dict[str, Threshold]:
    """By figure. Raises ValueError."""
    thresholds = {}
    for key, value in given.items():
        figure = figure_named(key)
        try:
            thresholds[figure] = parse_threshold(figure, value)
        except ValueError as error:
            raise ValueError(sentence(f"The threshold for {key}: {error}")) from None
    return thresholds

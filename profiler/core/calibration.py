"""Fitted constants, and which of them apply to a set-up. The arithmetic is elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from math import prod
from typing import NamedTuple

from packaging.version import Version

# How unlike two set-ups are. One minor release changes less than a GPU generation does.
_PER_MINOR_RELEASE = 0.25
_OTHER_PATCH_RELEASE = 0.05
_OTHER_BUDGET_RULE = 20.0
_OTHER_DRIVER = 0.01
_SAME_GENERATION = 0.3
_OTHER_GENERATION = 1.5
_OTHER_RANK_COUNT = 0.1
_OTHER_PARALLELISM = 5.0
_OTHER_INTERCONNECT = 40.0
_OTHER_KERNELS = 1.0
_OTHER_CAPTURE = 25.0
_OTHER_KIND_OF_MEMORY = 100.0
_UNIFIED_CAPABILITY = 12.1
SAME_SETUP = _OTHER_DRIVER + _OTHER_PATCH_RELEASE
"""Up to this distance, a constant counts as fitted on the very set-up that is asked about."""


class Setup(NamedTuple):
    """What a constant can depend on. None means any."""

    version: str
    budget_rule: str | None = None
    gpu: str | None = None
    compute_capability: float | None = None
    total_mib: int | None = None
    """The same card shows another total under another driver."""
    layout: str | None = None
    """`tp2`, `pp4` and so on. Data-parallel engines that share experts count as `tp`."""
    captures_twice: bool | None = None
    """The graphs are captured once to estimate them, which makes the second capture smaller."""

    @property
    def is_switched(self) -> bool:
        """Data-centre GPUs from Hopper on get further all-reduce buffers, and other kernels."""
        return 9 <= (self.compute_capability or 0) < 11


class Constant(NamedTuple):
    name: str
    value: float
    setup: Setup
    last_version: str
    """It was fitted on releases from `setup.version` to this one."""
    runs: int
    models: int
    is_scaled: bool = False
    """The runs fixed only a common factor for this constant and the others of its formula."""

    def covers(self, version: str) -> bool:
        return _version_distance(self.setup.version, self.last_version, version) <= SAME_SETUP

    def distance_to(self, asked: Setup) -> float:
        own = self.setup
        distance = _version_distance(own.version, self.last_version, asked.version)
        if own.budget_rule not in (None, asked.budget_rule):
            distance += _OTHER_BUDGET_RULE
        if own.captures_twice not in (None, asked.captures_twice):
            distance += _OTHER_CAPTURE
        if own.gpu not in (None, asked.gpu):
            gap = abs((own.compute_capability or 0) - (asked.compute_capability or 8.9))
            distance += _OTHER_GENERATION + gap / 10 if gap else _SAME_GENERATION
            distance += _OTHER_KERNELS * (own.is_switched != asked.is_switched)
            # Non-torch memory there includes the host's, which says nothing about another GPU.
            distance += _OTHER_KIND_OF_MEMORY * (own.compute_capability == _UNIFIED_CAPABILITY)
        elif own.total_mib not in (None, asked.total_mib):
            distance += _OTHER_DRIVER
        if own.layout and asked.layout and own.layout != asked.layout:
            doublings = abs(int(own.layout[2:]).bit_length() - int(asked.layout[2:]).bit_length())
            distance += _OTHER_RANK_COUNT * max(doublings, 1)
            distance += _OTHER_PARALLELISM * (own.layout[:2] != asked.layout[:2])
        if own.layout and own.is_switched != asked.is_switched:
            distance += _OTHER_INTERCONNECT
        return distance


@cache
def _version_distance(first: str, last: str, asked: str) -> float:
    low, high, wanted = (Version(Version(text).base_version) for text in (first, last, asked))
    if low <= wanted <= high:
        return 0
    nearest = low if wanted < low else high
    minors = abs(100 * (nearest.major - wanted.major) + nearest.minor - wanted.minor)
    return _PER_MINOR_RELEASE * minors or _OTHER_PATCH_RELEASE * (
        1 - 0.5 ** abs(nearest.micro - wanted.micro)
    )


class Calibration:
    """Among constants that are equally near, the earlier one applies."""

    def __init__(self, constants: Iterable[Constant] = ()) -> None:
        self.constants = tuple(constants)
        self._by_name: dict[str, list[Constant]] = defaultdict(list)
        for constant in self.constants:
            self._by_name[constant.name].append(constant)
        self._nearest: dict[tuple[str, Setup], tuple[Constant, float] | None] = {}

    def over(self, base: "Calibration") -> "Calibration":
        return Calibration((*self.constants, *base.constants))

    def nearest(self, name: str, setup: Setup) -> tuple[Constant, float] | None:
        """The constant that applies, and its distance."""
        key = name, setup
        if key not in self._nearest:
            pairs = ((each, each.distance_to(setup)) for each in self._by_name.get(name, ()))
            self._nearest[key] = min(pairs, key=lambda pair: pair[1], default=None)
        return self._nearest[key]

    def value(self, name: str, setup: Setup) -> float:
        """0 for a constant that no data has determined."""
        found = self.nearest(name, setup)
        return found[0].value if found else 0.0


Factors = tuple[int, ...]
"""A product, kept apart so that it can be shown."""


class Linear(NamedTuple):
    """A size in bytes: arithmetic, plus fitted constants times arithmetic."""

    label: str
    exact: Mapping[str, Factors] = {}
    """By what they are, the sizes that need no constant."""
    fitted: Mapping[str, Factors] = {}
    """By a constant's name, what it multiplies."""

    @property
    def exact_bytes(self) -> int:
        return sum(map(prod, self.exact.values()))

    def evaluate(self, calibration: Calibration, setup: Setup) -> int:
        total: float = self.exact_bytes
        for name, factors in self.fitted.items():
            total += prod(factors) * calibration.value(name, setup)
        return round(total)


class ConstantSpec(NamedTuple):
    """How `calibrate` treats a constant."""

    figure: str
    scope: tuple[str, ...]
    """The fields of a Setup that get a value of their own."""
    needs: str
    """The runs that determine it."""
    first_guess: float = 0.0
    """From reading the source. It starts the fit, and stands in where there is no data."""
    may_be_negative: bool = False
    needs_cold_cache: bool = False

"""The file that `calibrate` writes and `--calibration` reads."""

import json
from collections.abc import Mapping
from functools import cache
from math import isfinite
from pathlib import Path
from typing import Any

from packaging.version import Version

from profiler.core.calibration import SAME_SETUP, Calibration, Constant, Setup
from profiler.core.errors import InputError
from profiler.core.files import read_whole

SHIPPED_PATH = Path(__file__).with_name("calibration.json")

_KIND = "kvscope calibration"
_SETUP_FIELDS = Setup._fields
_MOST_SETUPS_NAMED = 3


class OwnCalibration(Calibration):
    """A user's constants, over the shipped ones."""

    def __init__(self, own: Calibration) -> None:
        super().__init__(own.over(shipped_calibration()).constants)
        # A constant that is kept for every release only spans those of its runs.
        self._of_one_setup = [each for each in own.constants if each.setup.budget_rule] or [
            each for each in own.constants if each.setup.gpu
        ]

    def mismatch(self, version: str, gpu: str) -> str | None:
        """A warning, unless it was fitted on this release and this GPU."""
        on_the_gpu = [each for each in self._of_one_setup if each.setup.gpu == gpu]
        if not self._of_one_setup or any(
            each.distance_to(each.setup._replace(version=version)) <= SAME_SETUP
            for each in on_the_gpu
        ):
            return None
        fitted = {(each.last_version, each.setup.gpu) for each in on_the_gpu or self._of_one_setup}
        setups = sorted(fitted, key=lambda each: (Version(each[0]), str(each[1])), reverse=True)
        named = ", ".join(f"{release} on {card}" for release, card in setups[:_MOST_SETUPS_NAMED])
        more = len(setups) - _MOST_SETUPS_NAMED
        other = (
            f"ask about release {setups[0][0]}" if on_the_gpu else f"ask about the {setups[0][1]}"
        )
        return (
            f"Your calibration does not apply to {version} on {gpu}: it was fitted on {named}"
            f"{f' and {more} more' if more > 0 else ''}. Its constants are used only where no "
            f"built-in one is nearer. Calibrate on this set-up, or {other}."
        )


@cache
def shipped_calibration() -> Calibration:
    return Calibration(map(_constant, json.loads(SHIPPED_PATH.read_bytes())["constants"]))


def load_calibration(path: Path | None = None) -> Calibration:
    """The constants in `path`, with the shipped ones for any set-up that is nearer to those."""
    return shipped_calibration() if path is None else OwnCalibration(_read(path))


def is_calibration(path: Path) -> bool:
    try:
        _read(path)
    except InputError:
        return False
    return True


def calibration_text(calibration: Calibration, about: Mapping[str, object]) -> str:
    """One constant per line, so that a change reads well in a diff."""
    from profiler.store.migrations import CALIBRATION

    head = json.dumps({"schema_version": CALIBRATION.version, "kind": _KIND, **about}, indent=2)
    lines = ",\n".join(f"    {json.dumps(_entry(each))}" for each in calibration.constants)
    return f'{head.removesuffix("}").rstrip()},\n  "constants": [\n{lines}\n  ]\n}}\n'


def _entry(constant: Constant) -> dict[str, object]:
    setup = {name: value for name, value in constant.setup._asdict().items() if value is not None}
    return {
        "name": constant.name,
        "value": constant.value,
        "versions": [setup.pop("version"), constant.last_version],
        **setup,
        "runs": constant.runs,
        "models": constant.models,
        **({"scaled": True} if constant.is_scaled else {}),
    }


def _constant(entry: Mapping[str, Any]) -> Constant:
    first, last = entry["versions"]
    setup = Setup(first, **{name: entry[name] for name in _SETUP_FIELDS if name in entry})
    support = entry["runs"], entry["models"], entry.get("scaled", False)
    return Constant(entry["name"], float(entry["value"]), setup, last, *support)


def _read(path: Path) -> Calibration:
    from profiler.store.migrations import CALIBRATION  # most estimates need not load the store

    next_step = "Give a file that `kvscope calibrate` wrote."
    try:
        data = json.loads(read_whole(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {next_step}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {next_step}") from error
    if not isinstance(data, dict) or data.get("kind") != _KIND:
        raise InputError(f"{path} is not a calibration. {next_step}")
    try:
        data = CALIBRATION.migrate(data, path)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. {next_step}") from error
    try:
        return Calibration([_checked(_constant(entry)) for entry in data["constants"]])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{path} has a damaged constant ({error!r}). {next_step}") from error


def _checked(constant: Constant) -> Constant:
    if not isfinite(constant.value) or abs(constant.value) > 2**50:
        raise ValueError(f"{constant.name} is {constant.value}")
    Version(constant.last_version)
    hash(constant)
    constant.distance_to(Setup("0.1", gpu="another", layout="tp2"))
    return constant

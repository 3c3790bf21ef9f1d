"""The builds that a bisection chooses among, and a scenario's points on one of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from profiler.capture.package_index import IndexSettings, list_releases
from profiler.core.errors import InputError, sentence
from profiler.core.requirement import as_release, read_install, without_credentials
from profiler.core.spec import RunSpec
from profiler.engines.registry import get_engine
from profiler.scenario import Scenario


class Build(NamedTuple):
    """One of the two is set."""

    version: str | None = None
    install: str | None = None

    @property
    def name(self) -> str:
        return self.version or without_credentials(self.install or "")

    def of(self, spec: RunSpec) -> RunSpec:
        return spec.model_copy(update={"engine": spec.engine.model_copy(update=self._asdict())})


def builds_between(scenario: Scenario, good: str, bad: str, listed: Sequence[str]) -> list[Build]:
    """Oldest first, with both ends. Without a list, the package index gives the releases."""
    _require_a_choice_of_builds(scenario)
    first, last = _read("--good", good), _read("--bad", bad)
    if first == last or (first.version and last.version and _order(first) > _order(last)):
        raise InputError(f"--good {first.name} must be older than --bad {last.name}.")
    middle = [_read("--builds", word) for text in listed for word in _split(text)]
    if not middle:
        middle = _releases_on_the_index(scenario, first)
    if first.version and all(build.version for build in middle):
        later = sorted((each for each in middle if _order(each) > _order(first)), key=_order)
        middle = [each for each in later if not last.version or _order(each) < _order(last)]
    else:  # commits have only the order of the list
        middle = middle[: middle.index(last)] if last in middle else middle
        middle = middle[middle.index(first) :] if first in middle else middle
    return list(dict.fromkeys([first, *middle, last]))


def points_of(scenario: Scenario) -> list[Scenario]:
    """A scenario for each point with its repeats, whatever builds it sweeps."""
    points: dict[str, dict[int, RunSpec]] = defaultdict(dict)
    for spec in map(Build().of, scenario.runs):
        points[spec.model_copy(update={"repeat": 0}).model_dump_json()][spec.repeat] = spec
    measured = replace(scenario, skip_hopeless=False)  # a predicted failure is no verdict
    return [replace(measured, runs=tuple(runs.values())) for runs in points.values()]


def _require_a_choice_of_builds(scenario: Scenario) -> None:
    for engine in {spec.engine for spec in scenario.runs}:
        if engine.image and "{version}" not in engine.image:
            raise InputError(
                "engine.image names one image, so every release would run the same. "
                "Write {version} in its tag."
            )
        if engine.command and not engine.image:
            raise InputError(
                "engine.command starts one build, so every release would run the same. "
                "Leave it out, and kvscope installs each release itself."
            )


def _read(option: str, text: str) -> Build:
    if version := as_release(text):
        return Build(version=version)
    try:
        return Build(install=read_install(text, Path.cwd()))
    except ValueError as error:
        raise InputError(sentence(f"{option}: {error}")) from None


def _split(text: str) -> list[str]:
    """A requirement may have commas of its own."""
    words = text.replace(",", " ").split()
    return words if all(map(as_release, words)) else [text]


def _order(build: Build) -> Version:
    return Version(build.version or "0")


def _releases_on_the_index(scenario: Scenario, good: Build) -> list[Build]:
    engine = get_engine(scenario.runs[0].engine.name)
    if engine.installer.package is None or good.version is None:
        cause = f"{engine.title} is on no package index" if good.version else "--good is no release"
        raise InputError(f"{cause}, so list what lies between --good and --bad with --builds.")
    releases = list_releases(engine.installer.package, IndexSettings.read().merged)
    return [Build(version=str(release)) for release in releases]

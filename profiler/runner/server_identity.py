"""Notices when another server takes the place of the one that `attach` watches."""

from collections.abc import Callable
from contextlib import suppress

from profiler.engines.base.reading import Pages, StatusPages, prometheus_samples

_START_TIME = ("process_start_time_seconds",)


class ServerChangedError(Exception):
    """Its text is the record's warning."""

    def __init__(self, name: str, at_s: float | None) -> None:
        self.has_known_time = at_s is not None
        when, kept = (
            ("during the watch", "Its readings may be of either server, so none is kept")
            if at_s is None
            else (f"after {at_s:.0f} s", "The record has only the readings from before that")
        )
        super().__init__(
            f"The server's {name} changed {when}: it restarted, or several servers are behind "
            f"this address. {kept}. Attach again, to one server."
        )


class ServerIdentity:
    """Both checks raise ServerChangedError. `at_s` is None if it could have been at any time."""

    def __init__(self, status_pages: StatusPages, pages: Pages, metrics_path: str) -> None:
        self._status_pages = status_pages
        paths = status_pages.paths
        self._metrics_file = next((name for name in paths if paths[name] == metrics_path), None)
        self._others = {name: paths[name] for name in pages if name != self._metrics_file}
        self._first: dict[tuple[str, str], object] = {}
        self._compare_pages({name: pages[name] for name in self._others}, 0)
        self.check_metrics(pages.get(self._metrics_file or "", ""), 0)

    def check_metrics(self, page: str, at_s: float) -> None:
        facts = self._facts({self._metrics_file: page}) if self._metrics_file else {}
        with suppress(ValueError):
            times = [each.value for each in prometheus_samples(page, _START_TIME)]
            facts["start time"] = max(times, default=None)
        self._compare("metrics", facts, at_s)

    def check_pages(self, get: Callable[[str], str], at_s: float | None) -> None:
        with suppress(ConnectionError):  # a server that is gone has not been replaced
            self._compare_pages({name: get(path) for name, path in self._others.items()}, at_s)

    def _compare_pages(self, pages: Pages, at_s: float | None) -> None:
        self._compare("pages", self._facts(pages), at_s)

    def _facts(self, pages: Pages) -> dict[str, object]:
        with suppress(ValueError, OverflowError, RecursionError):
            if self._status_pages.recognises(pages):
                server = self._status_pages.deployment(pages, ())
                readings = self._status_pages.readings(pages, None)
                named = {"model": server.model, "version": server.version}
                return {**named, **readings.settings, **readings.shared}
        return {}

    def _compare(self, source: str, facts: dict[str, object], at_s: float | None) -> None:
        for name, value in facts.items():
            if value is not None and self._first.setdefault((source, name), value) != value:
                raise ServerChangedError(name, at_s)

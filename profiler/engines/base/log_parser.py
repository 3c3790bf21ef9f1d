"""Parses the log of one start-up by an engine's `LogFormat`."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from profiler.core.evidence import Evidence
from profiler.core.figures import FIGURE_NAMES, Phase, RankFigures
from profiler.core.readings import Deployment, Readings, valid_settings
from profiler.core.units import GIB
from profiler.engines.base.log_failure import FailureTracker
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep, without_spaces
from profiler.engines.base.log_lines import LogLine, parse_line
from profiler.engines.base.reading import Pages, Reader
from profiler.engines.registry import all_engines

_MOST_WARNINGS = 5
_QUOTED_CHARACTERS = 160
_USAGE = "kv_usage_percent"


class LogParser:
    """Collects the facts that the rules match, and follows the phases and errors.

    A fact may be named as a setting, as a figure (`kv_cache_tokens`, or `weights_gib` for
    `weights_bytes`), or `version`, `model`, `gpu` or `kv_usage_percent`. An engine that needs more,
    such as figures for each rank, subclasses this.
    """

    def __init__(self, log_format: LogFormat) -> None:
        self.log_format = log_format
        self.phase = Phase.STARTUP
        self.facts: dict[str, str] = {}
        self.reached: StartupStep | None = None
        self.is_recognised = False
        """Whether anything shows that this engine wrote the log."""
        self._failure = FailureTracker(self.log_format)
        self._unparsed: dict[str, None] = {}
        self._rule_warnings: dict[str, None] = {}

    def readings(self) -> Readings:
        stated = {name: float(self.facts[name]) for name in FIGURE_NAMES if name in self.facts}
        sizes = {
            f"{name.removesuffix('_gib')}_bytes": float(text) * GIB
            for name, text in self.facts.items()
            if name.endswith("_gib")
        }
        version = self.facts.get("version")
        return Readings(
            shared=stated,
            ranks=[RankFigures.of(sizes | {"rank": 0})] if sizes else [],
            peak_kv_usage=self._peak_kv_usage(),
            settings=valid_settings(self.facts),
            versions={self.log_format.engine: version} if version else {},
            failure=self._failure.failure_in(self.phase),
            warnings=self._warnings(),
        )

    def deployment(self) -> Deployment:
        return Deployment(
            engine=self.log_format.engine,
            version=self.facts.get("version"),
            model=self.facts.get("model"),
            gpu=self.facts.get("gpu"),
            settings=valid_settings(self.facts),
            has_started=self.phase is Phase.IDLE,
        )

    @property
    def wants_next_line(self) -> bool:
        """Whether the parser is inside a message of several lines, and needs the next one."""
        return False

    def may_repeat(self, process: str) -> bool:
        """Whether this server has several processes of a name that is otherwise unique."""
        return False

    @property
    def has_failed(self) -> bool:
        return self._failure.cause is not None

    @property
    def shows_a_start(self) -> bool:
        """Whether the log showed a start-up, or a part of one."""
        is_under_way = self.reached or self.phase is not Phase.STARTUP or self._unparsed
        return bool(is_under_way or self._failure.failure_in(self.phase) or self.readings().ranks)

    @cached_property
    def _all_formats(self) -> Sequence[LogFormat]:
        """One engine may use another as a library, whose lines are then not its own."""
        return [reader.log_format for reader in rule_based_readers()]

    def feed(self, line: str) -> bool:
        """Read one raw line, and return whether it was relevant."""
        return sum(map(self.take, parse_line(line, self._all_formats))) > 0

    def take(self, entry: LogLine) -> bool:
        log_format, compact = self.log_format, without_spaces(entry.text)
        if entry.engine not in (None, log_format.engine):
            return False
        candidates = [rule for rule in log_format.rules if rule.key in compact]
        matches = [(rule, match) for rule in candidates if (match := rule.match(compact))]
        for rule, match in matches:
            stated = {name: text for name, text in match.groupdict().items() if text is not None}
            self._apply(rule, stated | dict([rule.states] if rule.states else []), entry)
        is_error = self._failure.take(entry, compact, self.phase)
        is_unparsed = not is_error and (
            any(rule.must_match and not rule.match(compact) for rule in candidates)
            or (not matches and self._resembles_a_figure(entry))
        )
        if is_unparsed and len(self._unparsed) < _MOST_WARNINGS:
            self._unparsed[entry.message.strip()[:_QUOTED_CHARACTERS]] = None
        if self._failure.cause:
            self.reached = StartupStep.END
        self.is_recognised |= bool(
            entry.engine
            or any(rule.step or rule.must_match for rule in candidates)
            or self._failure.known_outcome
            or (log_format.signature and log_format.signature in entry.text)
        )
        return bool(matches or is_error or is_unparsed)

    def _apply(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        self._note(rule, stated, entry)
        if rule.warning:
            self._rule_warnings[rule.warning] = None
        if rule.step:
            self.reached = max(rule.step, self.reached or rule.step)
        begins = rule.begins if not rule.only_in or self.phase in rule.only_in else None
        # Only becoming ready clears an error, since a failing server goes on logging.
        is_recovery = begins is Phase.IDLE and self.phase is not Phase.IDLE
        if begins or rule.step:
            self._failure.note_progress(is_recovery)
        if begins and self.phase is not Phase.IDLE:
            self.phase = begins

    def _note(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        for name, text in stated.items():
            value, earlier = text.replace(",", ""), self.facts.get(name)
            is_below_peak = name == _USAGE and earlier and float(value) <= float(earlier)
            if earlier is None or not (rule.is_fallback or is_below_peak):
                self.facts[name] = value

    def _resembles_a_figure(self, entry: LogLine) -> bool:
        """Whether a line that no rule knows may still state one."""
        return False

    def _number(self, name: str) -> int | None:
        return round(float(self.facts[name])) if name in self.facts else None

    def _peak_kv_usage(self) -> float | None:
        usage = float(self.facts.get(_USAGE, 0)) / 100
        return usage if 0 < usage <= 1 else None

    def _warnings(self) -> list[str]:
        warnings = [f"A line about memory was not understood: {line}" for line in self._unparsed]
        return [*warnings, *self._rule_warnings]


class RuleBasedReader(Reader):
    """The reader of an engine whose log is described by a `LogFormat`, and so can be imported."""

    def __init__(
        self, log_format: LogFormat, parser: Callable[[LogFormat], LogParser] = LogParser
    ) -> None:
        self.log_format = log_format
        self._parser = parser

    def new_log_reader(self) -> LogParser:
        return self._parser(self.log_format)

    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Pages
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        parser = self.new_log_reader()
        for line in log:
            parser.feed(line)
        return {"log": parser.readings()}, {}


def rule_based_readers() -> list[RuleBasedReader]:
    """Return the readers of the engines whose logs can be imported, in the registry's order."""
    readers = (engine.reader for engine in all_engines())
    return [reader for reader in readers if isinstance(reader, RuleBasedReader)]

"""Hands a scenario's tree to pydantic, and reports each fault and note with its line."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from profiler.core.errors import InputError, sentence
from profiler.core.redaction import is_secret_name
from profiler.core.settings import canonical_name
from profiler.core.units import parse_count
from profiler.core.value_types import DEFAULT_ENGINE, Release, as_list, cause_of, choose, parse_as
from profiler.engines.base.arguments import WrongArgumentError
from profiler.engines.registry import ENGINES, get_engine
from profiler.scenario.keys import advice_on_unknown, why_not_a_key
from profiler.scenario.model import (
    AXES,
    ENV_PREFIX,
    IGNORED_KEYS,
    OF_KEY,
    OF_VALUE,
    SECTION_KEYS,
    TOP_LEVEL,
    Context,
    ScenarioFile,
)
from profiler.scenario.yaml_file import Entries, Entry, Items, Node, Scalar, is_null, place, shorten

MAX_FAULTS = 20
MAX_NOTES = 20
Location: TypeAlias = tuple[str | int, ...]
"""Keys and indices, as in the `loc` of pydantic's errors."""

_SIZES = "cudagraph_capture_sizes"
_LENGTHS = {"prompt_tokens", "output_tokens"}
_SEVERAL = {_SIZES, "extra_args", *_LENGTHS}
"""Axes whose one value may be a list."""
_POINT_LISTS = ("include", "exclude")
_LISTS = (*_POINT_LISTS, "workloads")
"""Sections that are lists of mappings."""
_POINTS = ("settings", "sweep", *_POINT_LISTS)
_NESTED = ("find", "slurm", "kubernetes")
"""Sections whose values may be lists and mappings."""
_READ_AS_TEXT = {
    *_NESTED,
    "description",
    "model",
    "command",
    "image",
    "install",
    "env",
    "extra_args",
    "thresholds",
}
"""Here a number from a dict is taken as text too."""
_NO_COUNTS = {*_READ_AS_TEXT, "timeouts", "revision", "quantization", "load_format"}


class Document:
    """A scenario's data, the line of each value, and all that there is to say about them."""

    def __init__(self, tree: Node, source: str) -> None:
        self._source = source
        self._nodes: dict[Location, Node] = {}
        self._entries: dict[Location, Entry] = {}
        self._faults: dict[str, int] = {}
        self._notes: dict[str, str] = {}
        self._reported: set[Location] = set()
        self._table = get_engine(DEFAULT_ENGINE).arguments
        self.data = self._plain(tree, ())

    def validate(self, folder: Path) -> ScenarioFile:
        """Raises InputError with all the faults so far. Relative paths start from `folder`."""
        context = Context(folder, self._engine_name(), any(self._values_of_axis("image")))
        self._read_other_keys(context.engine)
        try:
            file = ScenarioFile.model_validate(self.data, context=context)
        except ValidationError as error:
            for fault in sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden"):
                self._report(fault)
        self._check_every_point_has_a_model()
        self.raise_faults()
        return file

    def line(self, *location: str | int) -> int | None:
        return self._nodes[self._nearest(location)].line

    def fault(self, line: int | None, message: str) -> None:
        self._faults[f"{place(self._source, line)}: {message}"] = line or 0

    def raise_faults(self) -> None:
        faults = sorted(self._faults, key=self._faults.__getitem__)
        if len(faults) > MAX_FAULTS:
            faults[MAX_FAULTS:] = [f"Stopped after {MAX_FAULTS} faults."]
        if faults:
            raise InputError("\n".join(faults))

    def note(self, line: int | None, message: str) -> None:
        """Say something once, at the first place where it applies."""
        self._notes.setdefault(message, f"{place(self._source, line)}: {message}")

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes.values())
        if len(notes) > MAX_NOTES:
            notes[MAX_NOTES:] = [f"{self._source}: {len(notes) - MAX_NOTES:,} more not shown."]
        return notes

    def _section(self, key: str) -> Any:
        return self.data.get(key) if isinstance(self.data, dict) else None

    def _engine_name(self) -> str:
        """A wrong name is reported with the other faults."""
        engine = self._section("engine")
        with suppress(ValueError):
            return choose(engine.get("name") if isinstance(engine, dict) else engine, ENGINES)
        return DEFAULT_ENGINE

    def _points(self) -> Iterator[tuple[Location, dict[str, Any]]]:
        """Each mapping whose keys are settings or axes."""
        found: list[tuple[Location, Any]] = [((key,), self._section(key)) for key in _POINTS[:2]]
        for key in _POINT_LISTS:
            found += [((key, n), each) for n, each in enumerate(self._section(key) or ())]
        return ((at, each) for at, each in found if isinstance(each, dict))

    def _values_of_axis(self, name: str) -> list[Any]:
        return [each for _, point in self._points() for each in as_list(point.get(name)) if each]

    def _may_run_another_build(self) -> bool:
        """The table has the choices of one release only."""
        engine = self._section("engine")
        shared = engine if isinstance(engine, dict) else {}
        if any(shared.get(name) or self._values_of_axis(name) for name in ("install", "image")):
            return True
        versions = filter(None, (shared.get("version"), *self._values_of_axis("engine_version")))
        with suppress(ValueError):
            return any(parse_as(Release, each) != self._table.release for each in versions)
        return True

    def _read_other_keys(self, engine: str) -> None:
        """Check the variables and arguments of each point, which `ScenarioFile` lets pass."""
        checks_choices = not self._may_run_another_build()
        for section, point in self._points():
            for name in [name for name in point if name not in _valid_keys(section)]:
                at = (*section, name)
                if not self._is_other_key(section, name):
                    self._report_unknown(at)
                    del point[name]
                elif reason := why_not_a_key(name, engine):
                    self._refuse(at, self._entries[at].line, reason)
                elif section == ("sweep",):
                    point[name] = [
                        self._other_value(name, each, (*at, n), checks_choices)
                        for n, each in enumerate(as_list(point[name]))
                    ]
                else:
                    point[name] = self._other_value(name, point[name], at, checks_choices)

    def _is_other_key(self, section: Location, name: str) -> bool:
        if not _is_in_point(section):
            return False
        if name.startswith(ENV_PREFIX):
            return section != ("settings",)
        return self._table.type_of(name) is not None

    def _other_value(self, name: str, value: object, at: Location, checks_choices: bool) -> Any:
        at = self._nearest(at)
        try:
            if not name.startswith(ENV_PREFIX):
                return self._table.read(name, value, checks_choices)
            if isinstance(value, list | dict):
                raise WrongArgumentError("expected one value, as text.")
        except WrongArgumentError as error:
            inner = self._nearest((*at, *error.path))
            line = self._entries[inner].line if inner != at else self.line(*at)
            if at not in self._reported:
                self.fault(line, f"{at[0]}.{error.below(_shown_key(name))}: {error}")
        return value

    def _report_unknown(self, at: Location) -> None:
        entry, valid = self._entries[at], _valid_keys(at[:-1])
        key = _shown_key(entry.key)
        advice = advice_on_unknown(key, valid, self._table)
        self.fault(entry.line, f"unknown key {key!r} in {_label(at[:-1])}. {advice}")

    def _plain(self, node: Node, at: Location) -> Any:
        """The node as dicts, lists and the text that was typed, with keys in their proper form."""
        self._nodes[at] = node
        if len(at) == 1 and at[0] in _LISTS and not isinstance(node, Items):
            return [self._plain(node, (*at, 0))]
        if _takes_list(at):
            self._check_list_notation(node, at)
        if isinstance(node, Items):
            return [self._plain(item, (*at, index)) for index, item in enumerate(node.items)]
        return self._mapping(node, at) if isinstance(node, Entries) else self._scalar(node, at)

    def _mapping(self, node: Entries, at: Location) -> dict[str, Any]:
        valid = _valid_keys(at)
        takes_any_key = at in (("env",), ("thresholds",)) or _is_in_json(at)
        if not (valid or takes_any_key or at[0] in _NESTED):
            return {}  # pydantic refuses it, and no message may show what it holds
        found: dict[str, Entry] = {}
        for entry in node.entries:
            if not at and re.match(IGNORED_KEYS, entry.key):
                continue
            name = self._name_of(entry.key, at) if valid else entry.key
            first = found.get(name)
            if first is None or (first.inherited and not entry.inherited):
                found[name] = entry
            elif not entry.inherited:
                spelling = "" if first.key == entry.key else f" as {shorten(first.key)!r}"
                line = "" if first.line is None else f" on line {first.line}"
                self.fault(
                    entry.line,
                    f"duplicate key {shorten(entry.key)!r} in {_label(at)}: "
                    f"already given{spelling}{line}. Keep one.",
                )
        data: dict[str, Any] = {}
        for name, entry in found.items():
            self._entries[*at, name] = entry
            if valid and name not in valid and not self._is_other_key(at, name):
                data[name] = None
            elif not (valid and is_null(entry.value)) or _is_in_point(at):
                data[name] = self._plain(entry.value, (*at, name))
        return data

    def _name_of(self, key: str, section: Location) -> str:
        if not _is_in_point(section):
            return canonical_name(key)
        if key.lower().startswith(ENV_PREFIX):
            return ENV_PREFIX + key[len(ENV_PREFIX) :]
        return self._table.name_of(key)

    def _scalar(self, node: Scalar, at: Location) -> object:
        names = _names(at)
        is_variable = _is_in_point(at) and names[-1].startswith(ENV_PREFIX)
        if _is_in_json(at) and not (names[1] == "hf_overrides" and _is_axis_value(at)):
            name = ".".join(key for key in at[1:] if isinstance(key, str))
            wanted = self._table.type_of(self._table.name_of(name))
            is_text = wanted and wanted.kind == "text" and wanted.form != "optional"
            if "\0" in node.text:
                self._refuse(at, node.line, "holds a NUL character.")
            return node.text if is_text and not is_null(node) else node.typed
        if is_null(node) and not node.text and len(names) > 1 and at[0] in _NESTED:
            self.fault(node.line, f"{_label(at)}: expected text, got nothing.")
        elif is_null(node) and (not node.text or _is_axis_value(at) or _valid_keys(at)):
            return None
        if "\0" in node.text:
            self._refuse(at, node.line, "holds a NUL character.")
        if (
            re.fullmatch(r"\d{1,30} ?[km]", node.text)
            and not is_variable
            and _NO_COUNTS.isdisjoint(names)
        ):
            capital = node.text.upper()
            self.note(
                node.line,
                f"{node.text} is {parse_count(node.text):,}, as in `vllm serve`. "
                f"For {parse_count(capital):,}, write {capital}.",
            )
        return node.text if is_variable or _READ_AS_TEXT.intersection(names) else node.written

    def _check_list_notation(self, node: Node, at: Location) -> None:
        """Valid YAML that does not mean what its writer thinks."""
        label, is_axis = _label(at), at[0] == "sweep" and len(at) == 2
        text = node.text if isinstance(node, Scalar) else ""
        items = node.items if isinstance(node, Items) else ()
        values = [item for item in items if isinstance(item, Scalar) and not is_null(item)]
        wanted = self._table.types.get(str(at[-1]))
        if is_axis and is_null(node) and not text:
            self._refuse(at, self._entries[at].line, "has no values. List some or remove it.")
        elif isinstance(node, Items) and not items:
            self._refuse(at, node.line, "the list is empty. Give it a value or remove it.")
        elif is_axis and _may_be_secret(str(at[1])):
            return
        elif re.fullmatch(r"[\w.%]+(, [\w.%]+)+", text):
            self._refuse(at, node.line, f"a list needs brackets: [{shorten(text)}].")
        elif re.fullmatch(r"[1-9]\d{0,2}(,[1-9]\d\d)+", text):
            self.note(
                node.line, f"{label}: {text} is read as one number. For several, write [{text}]."
            )
        elif at == ("sweep", _SIZES) and len(values) > 1:
            self.note(
                self._entries[at].line,
                f"{label}: each number is a point that captures that one size. For one point "
                "with all of them, write [[1, 2, 4]]; for an upper bound, sweep "
                "max_cudagraph_capture_size.",
            )
        elif is_axis and len(values) > 1 and wanted and wanted.is_list:
            self.note(
                self._entries[at].line,
                f"{label}: each item is a point. For one point with all of them, write [[a, b]].",
            )
        for item in (each for each in values if re.fullmatch(r"0\d\d", each.text)):
            self.fault(
                item.line,
                f"{label}: {item.text} looks like the end of a number such as 4,096. "
                "A comma separates items here, so write 4096.",
            )

    def _check_every_point_has_a_model(self) -> None:
        """A model validator would not run beside other faults, such as a misspelt `model`."""
        data = self.data
        if not isinstance(data, dict) or "model" in data:
            return
        axes = data["sweep"] if isinstance(data.get("sweep"), dict) else {}
        points = {n: each for n, each in enumerate(data.get("include", ())) if each is not None}
        unnamed = [n for n in points if not isinstance(points[n], dict) or "model" not in points[n]]
        if "model" not in axes and (axes or len(unnamed) == len(points)):
            message = "`model` is missing. Give a Hub id, a model folder or a config file."
            self.fault(self.line(), message)
            return
        for index in unnamed:
            message = "include: this point needs a `model`, as the top level has none."
            self.fault(self.line("include", index), message)

    def _refuse(self, at: Location, line: int | None, message: str) -> None:
        """Report a value once, whatever else pydantic finds wrong with it."""
        if at not in self._reported:
            self._reported.add(at)
            self.fault(line, sentence(f"{_label(at)}: {message}"))

    def _nearest(self, location: Location) -> Location:
        """pydantic's location is longer than the file's where one value stands for a list."""
        return location if location in self._nodes else self._nearest(location[:-1])

    def _report(self, fault: ErrorDetails) -> None:
        location, cause = fault["loc"], cause_of(fault)
        at = self._nearest(location)
        node, kind = self._nodes[at], _kind_of(self._nodes[at])
        if {at, at[:2]} & self._reported or fault["type"] == "too_short":
            return
        if fault["type"] == "extra_forbidden" and _valid_keys(location[:-1]):
            self._report_unknown(location)
        elif fault["type"] == OF_KEY:
            self._reported.add(at)
            self.fault(self._entries[at].line, f"{at[0]}: {cause}")
        elif len(at) > 1 and at[0] in _NESTED:
            self._reported.add(at[:2])
            label = ".".join(shorten(name) for name in location if isinstance(name, str))
            self.fault(self._entries[at[:2]].line, sentence(f"{label}: {cause}"))
        elif isinstance(node, Items) and (advice := _advice_on_a_list(at)):
            self._refuse(at, node.line, f"expected one value, got a list. {advice}")
        elif fault["type"] in ("model_type", "dict_type"):
            form = "a mapping (`key: value`, with a space after the colon)"
            self.fault(node.line, f"{_label(at)} must be {form}, not {kind}.")
        elif _is_in_workload(at) and isinstance(node, Entries):
            self._refuse(at, node.line, cause if _valid_keys(at) else _why_no_mapping(at))
        elif fault["type"] == OF_VALUE:
            self.fault(node.line, f"{_label(at)}: {cause}")
        elif fault["input"] is None or not (isinstance(node, Scalar) or _is_a_load_command(at)):
            self._refuse(at, node.line, f"expected text, got {kind}.")
        else:
            self._refuse(at, node.line, cause)


def _names(at: Location) -> list[str]:
    """The top-level key, and the key within that section."""
    return [name for name in at if isinstance(name, str)][:2]


def _shown_key(key: str) -> str:
    return shorten(key.partition("=")[0])  # `NAME=secret` in braces is one key to YAML


def _label(at: Location) -> str:
    names = ["engine"] if at == ("engine", "name") else _names(at)
    return ".".join(map(_shown_key, names)) or "the scenario"


def _valid_keys(at: Location) -> Collection[str]:
    """Empty where no section belongs."""
    if not at:
        return TOP_LEVEL
    is_section = len(at) == (2 if at[0] in _LISTS else 1)
    return SECTION_KEYS.get(str(at[0]), ()) if is_section else ()


def _is_in_point(at: Location) -> bool:
    return bool(at) and at[0] in _POINTS


def _is_in_json(at: Location) -> bool:
    """Within a setting that may hold any JSON, as far as the file's reader can tell."""
    names = _names(at)
    if not _is_in_point(at) or len(names) < 2 or names[1].startswith(ENV_PREFIX):
        return False
    return names[1] == "hf_overrides" or names[1] not in AXES


def _is_axis_value(at: Location) -> bool:
    match at:
        case ("model" | "compile_cache",) | ("settings" | "sweep", str()):
            return True
        case ("sweep", str(), int()) | ("include" | "exclude", int(), str()):
            return True
    return False


def _takes_list(at: Location) -> bool:
    is_axis = len(at) == 2 and at[0] == "sweep" and isinstance(at[1], str)
    is_lengths = _is_in_workload(at) and at[-1] in _LENGTHS
    is_sizes = _is_axis_value(at) and not {_SIZES, *_LENGTHS}.isdisjoint(at)
    return is_axis or is_lengths or is_sizes


def _may_be_secret(name: str) -> bool:
    return name.startswith(ENV_PREFIX) or name == "extra_args" or is_secret_name(name)


def _is_in_workload(at: Location) -> bool:
    return at[:1] in (("workload",), ("workloads",))


def _is_a_load_command(at: Location) -> bool:
    return _is_in_workload(at) and at[-1] == "command"


def _advice_on_a_list(at: Location) -> str | None:
    """None where a list is in its place."""
    if at == ("workload",):
        return "List several under `workloads`."
    if _is_in_workload(at) and at[-1] == "concurrency":
        return "List several under `sweep`."
    is_single = _is_axis_value(at) and _SEVERAL.isdisjoint(at)
    return "`sweep` takes a flat list." if is_single else None


def _why_no_mapping(at: Location) -> str:
    if "command" in at:
        return 'a placeholder needs quotes, as in "{url}".'
    return "expected a number, got a mapping."


def _kind_of(node: Node) -> str:
    """Describe a value without showing it, since it may be a secret."""
    if isinstance(node, Scalar):
        return "nothing" if is_null(node) else "a single value"
    return "a list" if isinstance(node, Items) else "a mapping"

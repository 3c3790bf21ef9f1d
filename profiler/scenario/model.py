"""The pydantic model of a scenario file, and the JSON Schema that it gives for editors.

Arguments and variables may hold secrets, so messages name them and never show their values.
"""

import json
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    WrapValidator,
    create_model,
    field_validator,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import InitErrorDetails, PydanticCustomError
from typing_extensions import TypeAliasType

from profiler.core.errors import sentence
from profiler.core.requirement import read_install
from profiler.core.settings import ALIASES, SETTING_NAMES, Settings
from profiler.core.spec import (
    CompileCacheChoice,
    EngineSpec,
    Search,
    Searchable,
    Timeouts,
)
from profiler.core.thresholds import FIGURE_SPELLINGS, parse_thresholds
from profiler.core.typography import why_mistyped
from profiler.core.value_types import (
    DEFAULT_ENGINE,
    WORD_SCHEMA,
    Count,
    StrictData,
    Switch,
    as_list,
    one_of,
    split_words,
)
from profiler.core.workload import AnyWorkload, CommandWorkload, Workload
from profiler.engines.registry import ENGINES, all_engines, get_engine
from profiler.scenario.cluster_options import Kubernetes, Slurm
from profiler.scenario.yaml_file import shorten

RUN_AXES = ("model", "engine_version", "install", "image", "extra_args", "compile_cache")
LOAD_AXES = tuple(Workload.model_fields)
AXES = RUN_AXES + LOAD_AXES + SETTING_NAMES
"""Those that are validated here. `Document` reads the variables and the other arguments."""
ENV_PREFIX = "env."
IGNORED_KEYS = r"^(x-|\$schema$)"
"""Top-level keys that hold YAML anchors or are meant for an editor."""
OF_KEY, OF_VALUE = "scenario_key", "scenario_value"
"""The types of the errors raised here. They say which line to report."""

_IMAGE_NAME = re.compile(r"[A-Za-z0-9](?:[\w.:/@-]|\{version\})*")
VARIABLE_NAME = re.compile(r"[A-Za-z_][\w.-]*")


class Context(NamedTuple):
    """What a validator needs to know of the rest of the file."""

    folder: Path
    """Relative paths start there."""
    engine: str
    has_image_axis: bool


def _error(message: str, kind: str = OF_VALUE) -> PydanticCustomError:
    return PydanticCustomError(kind, "{message}", {"message": message})


def _raise_all(errors: list[tuple[str | int, PydanticCustomError]]) -> None:
    """Report several faults of a list or a mapping, each at its index or key."""
    if errors:
        details = [InitErrorDetails(type=error, loc=(at,), input=None) for at, error in errors]
        raise ValidationError.from_exception_data("scenario", details)


def _context(info: ValidationInfo) -> Context:
    assert isinstance(info.context, Context)
    return info.context


def _beside(info: ValidationInfo, written: str) -> Path:
    """Where a path in a scenario points. Links stay: a virtual environment's programs are links."""
    folder = _context(info).folder
    try:
        return folder / Path(written).expanduser()
    except RuntimeError:  # ~ of an unknown user
        return folder / written


class Model(NamedTuple):
    written: str
    path: Path | None
    """None for a Hub id."""


def _locate_model(given: str | None, info: ValidationInfo) -> Model:
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    written = (given or "").strip()
    if not written:
        raise _error("is empty. Give a Hub id, a model folder or a config file.")
    path, shown = _beside(info, written), repr(shorten(written))
    try:
        if path.is_dir():
            return Model(written, path.resolve())
        if path.is_file():
            # In the Hub's cache, config.json is a link to a blob far from the weights.
            return Model(written, path.parent.resolve() / path.name)
    except OSError as error:
        raise _error(f"cannot read {shown}: {error.strerror}.") from None
    if written.startswith((".", "/", "~")) or written.lower().endswith(".json"):
        raise _error(
            f"{shown} does not exist: looked for {path}. "
            "A relative path starts from the scenario's folder."
        )
    try:
        validate_repo_id(written)
    except ValueError:
        raise _error(
            f"{shown} is neither a path that exists (from {_context(info).folder}) "
            "nor a Hub id such as Qwen/Qwen3-8B."
        ) from None
    return Model(written, None)


def _overrides(given: object, handler: Callable[[object], object]) -> object:
    try:
        # As text it is the JSON that the flag takes.
        return handler(json.loads(given) if isinstance(given, str) else given) or None
    except (ValueError, RecursionError):
        raise _error("expected a mapping of JSON values, as in {vocab_size: 512}.") from None


def _read_image(image: str, info: ValidationInfo) -> str:
    if get_engine(_context(info).engine).installer.image_layout is None:
        able = " and ".join(each.name for each in all_engines() if each.installer.image_layout)
        raise _error(f"only {able} run in a container. Remove it.")
    if image.endswith(".sif") and "://" not in image:
        return str(_beside(info, image))
    if not _IMAGE_NAME.fullmatch(image):
        raise _error("expected NAME:TAG, or the path of a .sif file.")
    return image


def _read_install(text: str, info: ValidationInfo) -> str:
    try:
        return read_install(text, _context(info).folder)
    except ValueError as error:
        raise _error(sentence(str(error))) from None


def _split(text: str) -> list[str]:
    try:
        return split_words(text)
    except ValueError as error:
        raise _error(str(error)) from None


def _extra_args(
    given: object, handler: Callable[[object], tuple[str, ...]], info: ValidationInfo
) -> tuple[str, ...]:
    engine = get_engine(_context(info).engine)
    arguments: list[str] = []
    errors: list[tuple[str | int, PydanticCustomError]] = []
    for index, text in enumerate(handler(as_list(given))):
        try:
            words = _words_of_item(text) if isinstance(given, list) else _split(text)
            if reason := next(filter(None, map(why_mistyped, words)), None):
                raise _error(reason)
        except PydanticCustomError as error:
            errors.append((index, error))
            continue
        if words and not arguments and not words[0].startswith("-"):
            errors.append((index, _error("must start with a flag, as in `--seed 1`.")))
        errors += [
            (index, _error(each)) for each in map(engine.why_not_an_extra_arg, words) if each
        ]
        arguments += words
    _raise_all(errors)
    return tuple(arguments)


def _words_of_item(text: str) -> list[str]:
    """A list item is one word, except that `--seed 1` is plainly two."""
    flag_and_value = re.fullmatch(r"(--?[A-Za-z][\w.+-]*)\s+(.*)", text, re.DOTALL)
    if not flag_and_value:
        return [text]
    if flag_and_value[2].startswith(("{", "[")):  # splitting JSON would strip its quotes
        return list(flag_and_value.groups())
    return _split(text)


_ExtraArgs = Annotated[
    tuple[str, ...], WrapValidator(_extra_args, json_schema_input_type=str | list[str])
]


def _axis_type(name: str) -> Any:
    """One value of an axis. Null is the default, and so is Python's word for it."""
    if name == "model":
        about = Field(description="A Hub id, a model folder or a config file.")
        return Annotated[str | None, AfterValidator(_locate_model), about]
    if name == "compile_cache":
        text = "cold: an empty cache. warm: filled first. shared: the engine's own, as it is."
        shared = AfterValidator(lambda choice: choice or "shared")
        return Annotated[CompileCacheChoice | None, shared, Field(description=text)]
    if name == "extra_args":
        return Annotated[_ExtraArgs | None, AfterValidator(lambda words: words or None)]
    if name in LOAD_AXES:
        field = Workload.model_fields[name]
        checked = Annotated[(field.annotation, *field.metadata)]  # type: ignore[name-defined]
        return Annotated[checked | None, Field(description=field.description)]
    if name in ("image", "install"):
        about = Field(description=EngineSpec.model_fields[name].description)
        read = AfterValidator(_read_image if name == "image" else _read_install)
        return Annotated[Annotated[str, read] | None, about]
    field = Settings.model_fields.get(name) or EngineSpec.model_fields["version"]
    rules: list[object] = [Field(description=field.description)]
    if name == "hf_overrides":
        rules.append(WrapValidator(_overrides, json_schema_input_type=dict[str, Any] | str | None))
    if name != "cudagraph_mode":  # where NONE means off
        rules.append(BeforeValidator(lambda value: None if str(value).lower() == "none" else value))
    return Annotated[(field.annotation, *rules)]


_AXIS_TYPES: dict[str, Any] = {name: TypeAliasType(name, _axis_type(name)) for name in AXES}


def _with_keys(title: str, types: dict[str, Any]) -> GetPydanticSchema:
    """An annotation for a dict that keeps the order of the file, and checks these keys."""
    fields: dict[str, Any] = {name: (each, None) for name, each in types.items()}
    model = create_model(title, __config__=ConfigDict(extra="allow", defer_build=True), **fields)

    def in_order(given: Any, handler: Callable[[object], object]) -> dict[str, Any]:
        valid = handler(given)
        return {name: getattr(valid, name) if name in types else given[name] for name in given}

    annotated = Annotated[(model, WrapValidator(in_order))]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(annotated))


def _one_or_more(item: Any) -> Any:
    return Annotated[list[item], Field(min_length=1), BeforeValidator(as_list)]


_Point = Annotated[dict[str, Any], _with_keys("Point", _AXIS_TYPES)]
_Points = Annotated[list[_Point | None], BeforeValidator(as_list)]
_Settings = Annotated[
    dict[str, Any], _with_keys("Settings", {name: _AXIS_TYPES[name] for name in SETTING_NAMES})
]
_Sweep = Annotated[
    dict[str, list[Any]],
    _with_keys("Sweep", {name: _one_or_more(each) for name, each in _AXIS_TYPES.items()}),
]


_EngineName = Annotated[str, one_of(*ENGINES)]


class Engine(EngineSpec):
    name: _EngineName = DEFAULT_ENGINE

    @field_validator("command", mode="wrap", json_schema_input_type=str | list[str])
    @classmethod
    def _read_command(
        cls, given: object, handler: Callable[[object], tuple[str, ...]], info: ValidationInfo
    ) -> tuple[str, ...]:
        words = handler(_split(given) if isinstance(given, str) else as_list(given))
        if not words or not words[0].strip():
            raise _error("is empty. Write it as in `[vllm, serve]`.")
        program, *arguments = words
        if re.match(r"\w+=", program):
            raise _error("no shell runs it, so set variables under `env`.")
        # A bare name is looked up on PATH, as in a shell.
        return (str(_beside(info, program)) if "/" in program else program, *arguments)

    @field_validator("image", "install")
    @classmethod
    def _read_source(cls, given: str, info: ValidationInfo) -> str:
        return (_read_image if info.field_name == "image" else _read_install)(given, info)

    @field_validator("runtime")
    @classmethod
    def _require_image(cls, runtime: str, info: ValidationInfo) -> str:
        if not (info.data.get("image", True) or _context(info).has_image_axis):
            raise _error("give the `image` for it to run.")
        return runtime


def _variable_name(name: str) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise _error("not a variable's name. Write each as `NAME: value`.", OF_KEY)
    return name


def _variable_value(value: object) -> object:
    if value is None:
        # Not named: after a comma in braces, the "name" is the rest of a value.
        raise _error(
            'a variable has no value. Write "" for an empty one, '
            "and put a value that holds # & or a comma in quotes.",
            OF_KEY,
        )
    return value


def _thresholds(given: dict[str, str]) -> dict[str, str]:
    by_figure: dict[str, str] = {}
    errors: list[tuple[str | int, PydanticCustomError]] = []
    for key, text in given.items():
        try:
            by_figure |= {name: each.text for name, each in parse_thresholds({key: text}).items()}
        except ValueError as error:
            errors.append((key, _error(str(error), OF_KEY)))
    _raise_all(errors)
    return by_figure


def _closed(properties: dict[str, Any]) -> JsonSchemaValue:
    """A mapping of these keys. Other spellings are patterns, so that completion offers only one."""
    patterns = {}
    for name, schema in properties.items():
        words = [name, *(alias for alias, setting in ALIASES.items() if setting == name)]
        if "_" in name:
            patterns[f"^({'|'.join(words).replace('_', '[-_]')})$"] = schema
    return {
        "type": "object",
        "properties": properties,
        "patternProperties": patterns,
        "additionalProperties": False,
    }


def _short_for(key: str, given: object) -> object:
    """`engine: tgi` is short for `engine: {name: tgi}`, and `find` has such a form too."""
    is_short = not isinstance(given, dict) and (key == "name" or not isinstance(given, list))
    return {key: given} if is_short else given


_Engine = Annotated[
    Engine,
    BeforeValidator(partial(_short_for, "name"), json_schema_input_type=Engine | _EngineName),
]
_Search = Annotated[
    Search,
    BeforeValidator(partial(_short_for, "largest"), json_schema_input_type=Search | Searchable),
]
_Env = dict[
    Annotated[str, AfterValidator(_variable_name)], Annotated[str, BeforeValidator(_variable_value)]
]
_Thresholds = Annotated[
    dict[str, str],
    AfterValidator(_thresholds),
    WithJsonSchema(_closed(dict.fromkeys(FIGURE_SPELLINGS, WORD_SCHEMA))),
]


class ScenarioFile(StrictData, title="kvscope scenario"):
    """A model, the settings to measure it with, and a workload."""

    # Validate it with a `Context`.
    description: str | None = Field(None, description="What this scenario is for.")
    model: Annotated[Model | None, GetPydanticSchema(lambda _, of: of(_AXIS_TYPES["model"]))] = None
    engine: _Engine = Field(default_factory=Engine, description="The engine to start.")
    settings: _Settings = Field({}, description="Shared by every run.")
    sweep: _Sweep = Field({}, description="Axes, whose full product is run.")
    include: _Points = Field([], description="Extra points, each on top of the shared settings.")
    exclude: _Points = Field(
        [], description="Drops the swept points that match all keys of an entry."
    )
    workload: AnyWorkload | None = Field(None, description="The load to put the server under.")
    workloads: Annotated[list[AnyWorkload], BeforeValidator(as_list)] = Field(
        [], description="Several loads, which run one after another in the same start."
    )
    repeats: Count = Field(1, description="Runs of each point.")
    env: _Env = Field({}, description="The server's extra environment variables.")
    extra_args: _ExtraArgs = Field((), description="Flags passed through to the engine.")
    compile_cache: Annotated[
        str, GetPydanticSchema(lambda _, of: of(_AXIS_TYPES["compile_cache"]))
    ] = "shared"
    timeouts: Timeouts = Field(
        default_factory=Timeouts, description="Limits on each phase of a run."
    )
    thresholds: _Thresholds = Field(
        {},
        description="How much worse each figure may get in `kvscope compare`, as in 1% or 256MiB.",
    )
    find: _Search | None = Field(None, description="Search for a setting's limit at each point.")
    skip_hopeless: Switch = Field(False, description="Record points that cannot start as skipped.")
    slurm: Slurm = Field(default_factory=Slurm, description="For `kvscope submit --to slurm`.")
    kubernetes: Kubernetes = Field(
        default_factory=Kubernetes, description="For `kvscope submit --to kubernetes`."
    )


TOP_LEVEL = tuple(ScenarioFile.model_fields)
SECTION_KEYS: dict[str, Collection[str]] = {
    "settings": SETTING_NAMES,
    **dict.fromkeys(("sweep", "include", "exclude"), AXES),
    "engine": Engine.model_fields,
    **dict.fromkeys(("workload", "workloads"), (*LOAD_AXES, *CommandWorkload.model_fields)),
    "timeouts": Timeouts.model_fields,
    "find": Search.model_fields,
    "slurm": Slurm.model_fields,
    "kubernetes": Kubernetes.model_fields,
}


class _EditorSchema(GenerateJsonSchema):
    """Also admits the spellings that the loader takes. The loader has the last word."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return dict(WORD_SCHEMA)

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return super().int_schema(schema) | {"type": ["integer", "string"]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        forms = self.get_union_of_schemas([self.generate_inner(schema["schema"]), {"type": "null"}])
        default = schema.get("default")
        return forms | ({"default": default} if isinstance(default, int | str) else {})

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        inner = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return self.get_union_of_schemas([inner, inner["items"]])
        return inner

    def model_fields_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_fields_schema(schema)["properties"])


def _admit_other_arguments(definitions: dict[str, Any]) -> None:
    """By name only, which keeps the schema small. The loader checks their values."""
    names = get_engine(DEFAULT_ENGINE).arguments.names
    spellings = "|".join([*names, *ALIASES]).replace("_", "[-_]")
    forms = [{"enum": names}, {"pattern": rf"^({spellings})(\..+)?$"}]
    definitions["ArgumentName"] = {"anyOf": forms}
    argument = {"$ref": "#/definitions/ArgumentName"}
    axes = "|".join([*RUN_AXES, *LOAD_AXES, r"env\..+"]).replace("_", "[-_]")
    axis = {"anyOf": [argument, {"pattern": f"^({axes})$"}]}
    for title, keys in (("Settings", argument), ("Sweep", axis), ("Point", axis)):
        del definitions[title]["additionalProperties"]
        definitions[title]["propertyNames"] = keys


def scenario_schema() -> dict[str, Any]:
    schema = ScenarioFile.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=_EditorSchema
    )
    schema["patternProperties"][IGNORED_KEYS] = {}
    schema["anyOf"] = [{"required": [key]} for key in ("model", "sweep", "include")]
    schema["definitions"] = schema.pop("$defs")
    _admit_other_arguments(schema["definitions"])
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}

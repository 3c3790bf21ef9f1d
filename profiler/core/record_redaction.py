"""Every record passes through the filter when it is built or read, so no report needs to."""

import json
from functools import lru_cache

from profiler.core.record import Record
from profiler.core.redaction import Redactor, map_strings
from profiler.core.workload import CommandWorkload

_PLAIN = Redactor({}, hides_home=False)


def without_secrets(record: Record) -> Record:
    """Nearly all records have none, and the records of a sweep repeat their texts."""
    commands = [each.command for each in record.workloads if isinstance(each, CommandWorkload)]
    texts = (record.model, record.origin, record.reason, *record.notes, *record.warnings)
    mappings = (record.settings, record.effective_settings)
    if (
        _are_safe_variables(tuple(record.env.items()))
        and all(map(_are_safe_arguments, (record.extra_args, *commands)))
        and all(map(_is_safe_text, filter(None, texts)))
        and all(_is_safe_mapping(json.dumps(each)) for each in mappings)
    ):
        return record
    words = (*record.extra_args, *(word for each in commands for word in each))
    redactor = Redactor(record.env, words, hides_home=False)
    data = record.model_dump(mode="json")
    turns = (*data["workload_results"], data["workload_result"] or {})
    for load in (data["workload"], *data["workloads"], *(each.get("workload") for each in turns)):
        if load and "command" in load:
            load["command"] = list(redactor.args(load["command"]))
    if prediction := data["prediction"]:
        prediction["settings"] = redactor.values(prediction["settings"])
    given = {
        "env": redactor.env(record.env),
        "extra_args": redactor.args(record.extra_args),
        "settings": redactor.values(record.settings),
        "effective_settings": redactor.values(record.effective_settings),
    }
    return Record.model_validate(map_strings(redactor.text, data) | given)


@lru_cache(1024)
def _are_safe_variables(variables: tuple[tuple[str, str], ...]) -> bool:
    env = dict(variables)
    return Redactor(env, hides_home=False).env(env) == env


@lru_cache(1024)
def _are_safe_arguments(args: tuple[str, ...]) -> bool:
    return Redactor({}, args, hides_home=False).args(args) == args


@lru_cache(1024)
def _is_safe_text(text: str) -> bool:
    return _PLAIN.text(text) == text


@lru_cache(1024)
def _is_safe_mapping(as_json: str) -> bool:
    texts = {k: v for k, v in json.loads(as_json).items() if isinstance(v, str | list | dict)}
    return _PLAIN.values(texts) == texts

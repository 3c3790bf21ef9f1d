"""What tells one run from another, and one workload from another."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from profiler.analysis.compare.likeness import hides_settings
from profiler.core.figures import Outcome
from profiler.core.record import Record
from profiler.core.requirement import without_credentials
from profiler.core.spec import RunSpec
from profiler.core.workload import AnyWorkload, CommandWorkload, Workload

Labels = dict[AnyWorkload, str]
_DISTINGUISHING_SETTINGS = (
    "quantization",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "cudagraph_mode",
    "cudagraph_capture_sizes",
)
OUTCOME_WORDS = {
    Outcome.OK: "started",
    Outcome.KV_CACHE_TOO_SMALL: "KV pool too small",
    Outcome.NO_MEMORY_FOR_CACHE: "no memory for the KV pool",
    Outcome.INSUFFICIENT_FREE_MEMORY: "too little free memory",
    Outcome.OOM_LOAD: "out of memory while loading",
    Outcome.OOM_PROFILE: "out of memory in the profile run",
    Outcome.OOM_GRAPH_CAPTURE: "out of memory in graph capture",
    Outcome.OOM_WARMUP: "out of memory in warm-up",
    Outcome.OOM_SERVING: "out of memory under load",
    Outcome.INVALID_SETTINGS: "invalid settings",
    Outcome.TIMEOUT: "timed out",
    Outcome.SKIPPED: "skipped",
    Outcome.INCOMPLETE: "log cut off",
    Outcome.ERROR: "error",
}
_LONGEST_PROGRAM = 3
"""Words, as in `vllm bench serve`."""


def run_attributes(record: Record) -> dict[str, object]:
    return {
        "model": record.model,
        "engine": f"{record.engine}-{record.engine_version or 'unknown'}",
        **({"build": source} if (source := record.build_name.source) else {}),
        "device": device_label(record),
        **({"from": _show_origin(record.origin_or_id)} if record.origin else {}),
        **record.settings,
        **logged_settings(record),
        **record.env,
        **_workload_attribute(record.workloads),
        **({"extra_args": " ".join(record.extra_args)} if record.extra_args else {}),
        **({"compile_cache": record.compile_cache} if record.compile_cache else {}),
    }


def logged_settings(record: Record) -> dict[str, object]:
    """Where a log lacks the arguments, the engine's own config is what tells it from others."""
    if not (record.origin and hides_settings(record)):
        return {}
    shown = record.effective_settings
    telling = {name: shown[name] for name in _DISTINGUISHING_SETTINGS if name in shown}
    return {**telling, **record.detected_env}


def run_number(number: int, record: Record) -> str:
    """For a table of figures that names a run by its number alone."""
    return f"{number} (simulated)" if record.is_simulated else str(number)


def device_label(record: Record) -> str:
    return f"simulated {record.gpu or 'GPU'}" if record.is_simulated else record.device


def spec_attributes(spec: RunSpec) -> dict[str, object]:
    """What a scenario can sweep, apart from the model and the engine's name and version."""
    optional = {
        "extra_args": " ".join(spec.extra_args),
        "image": spec.engine.image,
        "install": spec.engine.install and without_credentials(spec.engine.install),
        "compile_cache": spec.compile_cache != "shared" and spec.compile_cache,
    }
    given = {name: value for name, value in optional.items() if value}
    return spec.settings.given() | spec.env | given


def _show_origin(origin: str) -> str:
    return origin if "://" in origin else PurePath(origin).name


def _workload_attribute(workloads: Sequence[AnyWorkload]) -> dict[str, object]:
    """A list is only counted, since each of its workloads has a row of its own."""
    if len(workloads) == 1:
        return {"workload": workload_labels(workloads)[workloads[0]]}
    return {"workloads": len(workloads)} if workloads else {}


def workload_labels(workloads: Iterable[AnyWorkload]) -> Labels:
    """A command is named by its program, and by the options that tell it from its like."""
    labels: Labels = {}
    by_program: dict[str, dict[CommandWorkload, list[str]]] = defaultdict(dict)
    for each in dict.fromkeys(workloads):
        if isinstance(each, Workload):
            labels[each] = each.summary
        else:
            program, options = _split_command(each.command)
            by_program[program][each] = options
    for program, commands in by_program.items():
        uses = Counter(option for options in commands.values() for option in set(options))
        for each, options in commands.items():
            own = (option for option in options if uses[option] < len(commands))
            labels[each] = " ".join([program, *own])
    return labels


def _split_command(command: Sequence[str]) -> tuple[str, list[str]]:
    """The program with its subcommands, and each option with its values."""
    program, options = [PurePath(command[0]).name], list[str]()
    for word in command[1:]:
        if not options and len(program) < _LONGEST_PROGRAM and word[:1].isalpha():
            program.append(word)
        elif options and options[-1].startswith("-") and not word.startswith("-"):
            options[-1] += f" {word}"
        else:
            options.append(word)
    return " ".join(program), options


def labels_in(records: Iterable[Record]) -> Labels:
    return workload_labels(each for record in records for each in record.workloads)

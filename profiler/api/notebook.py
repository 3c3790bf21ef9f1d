"""`plan`, `compare`, `calibrate` and `report` for Python. Each result shows itself as tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler.api.arguments import check_writable, name_list, optional_path, path_list, to_stderr
from profiler.core.errors import InputError
from profiler.core.files import write_atomically
from profiler.reporting.layout import Section, to_html, to_text

if TYPE_CHECKING:
    import pandas as pd

    from profiler.analysis.plan import PlanResult
    from profiler.core.record import Record

_Path = str | Path


@dataclass(frozen=True, repr=False)
class Result:
    """It prints as the command does."""

    rows: Sequence[dict[str, Any]]
    """What the command prints with --json."""
    sections: Sequence[Section] = field(compare=False)

    @property
    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.json_normalize(list(self.rows))

    def __repr__(self) -> str:
        return to_text(self.sections)

    def _repr_html_(self) -> str:
        return to_html(self.sections)


@dataclass(frozen=True, repr=False)
class Plan(Result):
    _plan: "PlanResult"

    @property
    def options(self) -> Sequence[dict[str, Any]]:
        """Those that fit, the cheapest first."""
        return self.rows

    def emit(self, target: str) -> str:
        """The first option as `plan --emit` writes it."""
        from profiler.api import plans

        plans.engine_for_target(self._plan.plan_request.request.engine, target)
        return plans.emit(self._plan, target)


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    passes: bool


def plan(
    model: _Path,
    *,
    context: int | str | None = None,
    concurrency: int | str | None = None,
    typical_length: int | str | None = None,
    traffic: "_Path | Record | None" = None,
    max_replicas: int = 1,
    gpu: str | Iterable[str] = (),
    instance: str | Iterable[str] = (),
    hardware: _Path | Iterable[_Path] = (),
    allow_fp8_kv: bool = False,
    allow_quantized: bool = False,
    min_tokens_per_second: float | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    compile_cache: str | None = None,
    env: Mapping[str, str] | None = None,
    calibration: _Path | None = None,
    rules: bool = False,
    **settings: Any,
) -> Plan:
    """Choose hardware and flags, as `kvscope plan` does. `model` may be a deployment."""
    from profiler.api import plans
    from profiler.estimate import read_request
    from profiler.reporting.plan import plan_sections

    if max_replicas < 1:
        raise InputError("max_replicas must be at least 1.")
    request = plans.plan_request(
        [str(model)],
        engine,
        env or {},
        has_context=context is not None,
        on_message=to_stderr,
        engine_version=engine_version,
        compile_cache=compile_cache,
    )
    request = read_request(dict(request) | {"settings": request.settings.given() | settings})
    source = Path(traffic).expanduser() if isinstance(traffic, str) else traffic
    result = plans.plan(
        request,
        context=context,
        concurrency=concurrency,
        typical_length=typical_length,
        traffic=plans.read_traffic(source) if source else None,
        max_replicas=max_replicas,
        rules=rules,
        gpus=name_list(gpu),
        instances=name_list(instance),
        hardware_files=path_list([hardware]),
        allow_fp8_kv=allow_fp8_kv,
        allow_quantized=allow_quantized,
        min_tokens_per_s=min_tokens_per_second,
        calibration=optional_path(calibration),
        on_message=to_stderr,
    )
    return Plan([each.to_dict() for each in result.options], plan_sections(result), result)


def compare(
    base: _Path,
    new: _Path | None = None,
    *,
    max_loss: str | int | None = None,
    thresholds: Mapping[str, str] | None = None,
    ignore: str | Iterable[str] = (),
    allow_missing: bool = False,
    **hints: Any,
) -> Comparison:
    """Compare as `kvscope compare` does. The hints are those of `import_logs`."""
    from profiler.api import reports
    from profiler.reporting.comparison import as_json
    from profiler.reporting.gate import gate_sections

    gate = reports.compare(
        Path(base).expanduser(),
        optional_path(new),
        hints,
        max_loss=None if max_loss is None else str(max_loss),
        thresholds=thresholds,
        ignored=name_list(ignore),
        allow_missing=allow_missing,
    )
    rows = [as_json(each, gate.fails_on(each)) for each in gate.comparisons]
    return Comparison(rows, gate_sections(gate), gate.passes)


def calibrate(
    *sources: _Path | Iterable[_Path],
    out: _Path,
    compile_cache: str | None = None,
    fetch_configs: bool = False,
    from_scratch: bool = False,
    **hints: Any,
) -> Result:
    """Fit the constants and write them to `out`, as `kvscope calibrate` does."""
    from profiler.api import calibration
    from profiler.reporting.calibration import calibration_sections

    fit, summary, _ = calibration.calibrate(
        path_list(sources),
        Path(out).expanduser(),
        overrides=hints,
        compile_cache=compile_cache,
        fetch_configs=fetch_configs,
        from_scratch=from_scratch,
        on_message=to_stderr,
    )
    return Result([summary], calibration_sections(fit))


def report(
    *sources: _Path | Iterable[_Path],
    out: _Path | None = None,
    details: bool = False,
    rules: bool = False,
) -> Result:
    """Report as `kvscope report` does. The suffix of `out` gives that file's format."""
    from profiler.api import reports
    from profiler.reporting.export import Format, render_sets, table_sections

    paths, path = path_list(sources), optional_path(out)
    check_writable(path, *paths)
    loaded = reports.load_found(paths, to_stderr)
    if path:
        form = Format.of_file(path) or Format.TABLE
        content = render_sets(
            loaded.found, form, damage=loaded.damage, details=details, rules=rules
        )
        write_atomically(path, content)
    rows = [each.model_dump(mode="json") for each in loaded.records]
    return Result(rows, table_sections(loaded.found, None, details, rules))

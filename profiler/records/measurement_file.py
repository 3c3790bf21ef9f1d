"""Measurement files, which have a request and its observed figures on each line."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from profiler.architecture import load_config
from profiler.core.errors import InputError, KvscopeError, did_you_mean
from profiler.core.figures import Outcome, RankFigures
from profiler.core.files import read_json_lines
from profiler.core.readings import Deployment, Failure, Readings
from profiler.core.record import MeasuredStart
from profiler.core.request import Request
from profiler.core.units import GIB
from profiler.core.value_types import as_list
from profiler.estimate import read_request
from profiler.records.build import build_record

_LARGEST_FIGURE = 2**50


class Measurement(NamedTuple):
    id: str
    model: str
    """The model as the file names it. The request has the path of its config instead."""
    request: Request
    outcome: Outcome
    figures: dict[str, Any]
    assumed: tuple[str, ...]


def read_measurements(path: Path) -> Iterator[Measurement | InputError]:
    """Yield an InputError in place of a bad line."""
    for number, row in read_json_lines(path):
        where = f"{path}:{number}"
        try:
            yield row if isinstance(row, InputError) else _measurement(row, where, path.parent)
        except (InputError, ValueError) as error:
            yield InputError(f"{where}: {error}")


def _measurement(row: object, where: str, folder: Path) -> Measurement:
    if not (isinstance(row, dict) and isinstance(row.get("observed"), dict) and "request" in row):
        raise InputError('a measurement needs "request" and "observed".')
    request = read_request(row["request"])
    return Measurement(
        id=str(row.get("id", where)),
        model=request.model,
        request=request.replace(
            model=_locate(request.model, folder), settings=request.settings.redacted()
        ),
        outcome=Outcome(row.get("outcome", "ok")),
        figures=_in_bytes(row["observed"]),
        assumed=tuple(map(str, as_list(row.get("assumed") or []))),
    )


def _in_bytes(observed: dict[str, Any]) -> dict[str, Any]:
    """A size may be given as `weights_bytes` or, as logs print it, as `weights_gib`."""
    figures = {}
    for name, value in observed.items():
        if value is None:
            continue
        if not isinstance(value, int | float) or not abs(value) < _LARGEST_FIGURE:
            raise InputError(f"{name}: expected a number, got {repr(value)[:60]}.")
        if name.endswith("_bytes") and value != int(value):
            raise InputError(
                f"{name}: {value} is no number of bytes. For GiB, end the name in _gib."
            )
        if name.endswith("_gib"):
            name, value = f"{name.removesuffix('_gib')}_bytes", value * GIB
        if name not in RankFigures.__dataclass_fields__:
            raise InputError(
                f"'{name}' is not a figure. {did_you_mean(name, RankFigures.__dataclass_fields__)}"
            )
        figures[name] = value
    return figures


def _locate(model: str, folder: Path) -> str:
    """A config file may lie beside the measurements, or in `configs` there or one level up."""
    places = (folder, folder / "configs", folder.parent / "configs")
    return next((str(place / model) for place in places if (place / model).exists()), model)


def start_of_measurement(row: Measurement) -> MeasuredStart:
    request, config = row.request, None
    with suppress(KvscopeError):
        config = load_config(request.model, request.settings.revision)
    shown = {k: v for k, v in request.settings.given().items() if k not in row.assumed}
    deployment = Deployment(
        engine=request.engine,
        version=request.engine_version,
        model=row.model,
        gpu=None if request.on_cpu else request.gpu,
        gpu_total_bytes=request.gpu_total_bytes,
        backend="cpu" if request.on_cpu else "cuda",
        settings=shown,
        launched_settings=shown,
        env=dict(request.env),
        extra_args=request.extra_args,
        assumed=row.assumed,
        has_started=row.outcome is Outcome.OK,
        request=request,
        config=config,
    )
    figures = RankFigures.of(row.figures | {"rank": 0})
    record = build_record(
        deployment,
        {"log": Readings(ranks=[figures], compile_cache=request.compile_cache)},
        why_unknown=lambda _: "the measurement does not state it",
        failure=None if row.outcome is Outcome.OK else Failure(row.outcome, ""),
        kvscope_version=None,
        id=row.id,
        made_by="import",
    )
    return MeasuredStart(record, request, config, row.figures)

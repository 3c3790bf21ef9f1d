"""Watches a running server, and makes a record of it."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import TypeAdapter

from profiler.architecture import Architecture, read_architecture
from profiler.capture.devices import memory_in_use
from profiler.capture.external_server import (
    LocalServer,
    Remote,
    StatusError,
    UnreachableError,
    find_local_server,
    parse_address,
)
from profiler.core.errors import InputError, MachineError
from profiler.core.evidence import LoadReading
from profiler.core.figures import Phase, RankFigures
from profiler.core.machine import SampledDevice, Sampling
from profiler.core.readings import Deployment, Readings
from profiler.core.record import Moment, Record, Watch, counter_fell
from profiler.core.redaction import Redactor
from profiler.engines.base import Engine
from profiler.engines.base.reading import Reader, StatusPages
from profiler.engines.registry import all_engines
from profiler.records.build import build_record, with_advice
from profiler.records.infer import Overrides, infer_deployment
from profiler.records.load import store_record
from profiler.runner.server_identity import ServerChangedError, ServerIdentity
from profiler.store import ResultsFolder

_READINGS_FILE = "readings.jsonl"
_SHORTEST_INTERVAL_S = 0.05
_GRACE_S = 2
"""How long after the watch an answer is still waited for."""

_KEY_VARIABLE = "KVSCOPE_API_KEY"
_NOT_ALLOWED = (401, 403)


@dataclass(frozen=True)
class AttachOptions:
    """Which server to watch, and for how long."""

    url: str
    duration_s: float = 30
    interval_s: float = 1
    gpus: str | None = None
    api_key_variable: str | None = None


class Watched(NamedTuple):
    record: Record
    was_interrupted: bool


def attach(
    options: AttachOptions,
    overrides: Overrides,
    results: ResultsFolder | None = None,
    on_reading: Callable[[Moment], None] = lambda _: None,
) -> Watched:
    """Watch a server and return its record. Ctrl-C ends the watch early and keeps the readings."""
    if options.interval_s < _SHORTEST_INTERVAL_S:
        raise InputError(f"Give an interval of at least {_SHORTEST_INTERVAL_S} s.")
    url, key = parse_address(options.url), api_key_in(options.api_key_variable)
    if results:
        results.create()
    started_at = datetime.now(UTC)
    moments: list[Moment] = []
    loads: list[LoadReading] = []
    was_interrupted = False
    with closing(Remote(url, key)) as remote:
        reader, status_pages, pages, warnings = detect_engine(remote, overrides.engine, bool(key))
        local = find_local_server(remote.peer, remote.port, options.gpus)
        identity = ServerIdentity(status_pages, pages, reader.metrics_path)
        try:
            for moment, load in _poll(options, remote, reader, local, identity):
                moments.append(moment)
                loads += filter(None, [load])
                on_reading(moment)
        except KeyboardInterrupt:
            was_interrupted = True
        except ServerChangedError as change:
            warnings.append(str(change))
            if not change.has_known_time:
                moments, loads = [], []

    missed = len(moments) - len(loads)
    redactor = Redactor({"API_KEY": key or ""}, (*local.command, options.url))
    pages = {name: redactor.text(text) for name, text in pages.items()}
    reported = _with_device(status_pages.deployment(pages, redactor.args(local.command)), local)
    metrics = status_pages.readings(pages, _architecture(reported, overrides))
    usages = (each.kv_usage for each in moments if each.kv_usage is not None)
    metrics.peak_kv_usage = max(usages, default=None)
    if metrics.engines:
        metrics.engines.kv_usage = [each.engine_kv_usage for each in moments]
    readings = {"metrics": metrics, "nvml": _sampled_peaks(moments, local)}
    deployment = infer_deployment(reported, readings, overrides)
    record = build_record(
        deployment,
        readings,
        why_unknown=lambda _: "a running server does not state it; its log may",
        calibration=overrides.calibration,
        capture_warnings=(*warnings, *_watch_warnings(moments, missed, local)),
        id=hashlib.sha256(f"{remote.address} {started_at}".encode()).hexdigest()[:12],
        made_by="attach",
        origin=remote.address,
        last_phase=Phase.IDLE,
        started_at=started_at,
        watch=Watch.of(moments, missed, loads),
        machine=local.machine,
        sampling=_sampling(local, options.interval_s),
    )
    record = with_advice(record, deployment, overrides.calibration)
    if results:
        as_json = TypeAdapter(Moment).dump_json
        timeline = "".join(f"{as_json(each).decode()}\n" for each in moments)
        store_record(results, record, deployment, pages | {_READINGS_FILE: timeline})
    return Watched(record, was_interrupted)


def _poll(
    options: AttachOptions,
    remote: Remote,
    reader: Reader,
    local: LocalServer,
    identity: ServerIdentity,
) -> Iterator[tuple[Moment, LoadReading | None]]:
    """Yield each moment, and the server's answer if any. A slow server is asked less often."""
    start, devices = time.monotonic(), local.machine.devices if local.machine else ()
    end = start + options.duration_s

    def get(path: str) -> str:
        if (left_s := end + _GRACE_S - time.monotonic()) <= 0:
            raise UnreachableError("the watch is over")
        return remote.get(path, left_s)

    was_away = False
    while True:
        elapsed, load = time.monotonic() - start, None
        with suppress(ConnectionError, ValueError, OverflowError):
            page = get(reader.metrics_path)
            identity.check_metrics(page, elapsed)
            load = reader.read_load(page)
        if was_away and load is not None:
            identity.check_pages(get, elapsed)
        was_away = load is None
        used = tuple(memory_in_use(devices).values())
        moment = Moment(time_s=round(elapsed, 3), gpu_bytes=used, **dict(load or LoadReading()))
        yield moment, load
        if elapsed >= options.duration_s or time.monotonic() >= end:
            break
        due = min(start + elapsed + options.interval_s, end)
        time.sleep(max(due - time.monotonic(), 0))
    identity.check_pages(get, None)


def _with_device(deployment: Deployment, local: LocalServer) -> Deployment:
    if local.why_no_gpus:
        deployment = replace(deployment, notes=(f"NVML was not read: {local.why_no_gpus}.",))
    if local.machine is None:
        return deployment
    first = local.machine.devices[0]
    return replace(
        deployment, gpu=first.name, gpu_total_bytes=first.cuda_total_bytes, backend="cuda"
    )


def _architecture(deployment: Deployment, overrides: Overrides) -> Architecture | None:
    config = infer_deployment(deployment, {}, overrides).config
    with suppress(InputError):
        model = read_architecture(config) if config else None
        return model if model and model.is_exact else None
    return None


def _sampled_peaks(moments: Sequence[Moment], local: LocalServer) -> Readings:
    """Report the fullest GPU as rank 0, since NVML does not tell which rank a GPU holds."""
    peak = max((size for each in moments for size in each.gpu_bytes if size), default=None)
    if peak is None:
        why = local.why_no_gpus or "NVML gave no reading"
        return Readings(not_applicable={"device_peak_bytes": why})
    return Readings(ranks=[RankFigures(rank=0, device_peak_bytes=peak)])


def _sampling(local: LocalServer, interval_s: float) -> Sampling | None:
    if local.machine is None:
        return None
    devices = (
        SampledDevice(id=each.uuid, baseline_bytes=None, other_processes=count, shared=bool(count))
        for each, count in zip(local.machine.devices, local.other_processes, strict=True)
    )
    method = "NVML memory info, with no baseline"
    return Sampling(kind="nvml", method=method, devices=tuple(devices), rate_hz=1 / interval_s)


def _watch_warnings(moments: Sequence[Moment], missed: int, local: LocalServer) -> Iterator[str]:
    if missed:
        yield f"/metrics gave no answer to {missed} of {len(moments)} readings."
    if counter_fell(moments):
        yield (
            "The count of preemptions fell: the server restarted, or several are behind this "
            "address. Attach to one server."
        )
    if any(local.other_processes):
        yield "Other processes use the server's GPU, and the peak includes their memory."
    elif None in local.other_processes:
        yield "The peak is all that is in use on the GPU; other users cannot be ruled out."


class Detected(NamedTuple):
    reader: Reader
    status_pages: StatusPages
    pages: dict[str, str]
    warnings: list[str]


def api_key_in(variable: str | None) -> str | None:
    of_engines = (pages.api_key_variable for _, pages in _attachable_engines())
    for name in [variable] if variable else filter(None, (_KEY_VARIABLE, *of_engines)):
        if key := os.environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds characters that no API key has. Set it again.")
            return key
    if variable:
        raise InputError(
            "--api-key-env names no variable that is set. Export the key, and give the "
            "variable's name, not the key."
        )
    return None


def _attachable_engines() -> list[tuple[Engine, StatusPages]]:
    return [(each, pages) for each in all_engines() if (pages := each.reader.status_pages)]


def detect_engine(remote: Remote, name: str | None, has_key: bool) -> Detected:
    """Find the engine behind an address. `name` limits the search to one engine."""
    candidates = [pair for pair in _attachable_engines() if name in (None, pair[0].name)]
    if not candidates:
        raise InputError(f"`kvscope attach` does not support {name}. Import its log instead.")
    about_key = "Check the API key." if has_key else f"Put its API key in {_KEY_VARIABLE}."
    all_errors: list[StatusError] = []
    for engine, status_pages in candidates:
        pages, errors = _fetch(remote, status_pages.paths)
        if status_pages.recognises(pages):
            warnings = [f"{each}. {about_key}" for each in errors if each.status in _NOT_ALLOWED]
            return Detected(engine.reader, status_pages, pages, warnings)
        all_errors += errors
    statuses = {each.status for each in all_errors}
    if statuses.intersection(_NOT_ALLOWED):
        raise InputError(f"{remote.address} refuses access (HTTP 401 or 403). {about_key}")
    if any(status >= 500 for status in statuses):
        raise MachineError(
            f"{remote.address} answers HTTP {max(statuses)}. Try again once the server is ready."
        )
    titles = " or ".join(engine.title for engine, _ in candidates)
    details = f" ({'; '.join(map(str, all_errors))})" if all_errors else ""
    raise InputError(
        f"{remote.address} does not answer as {titles} does{details}. Give the address of the "
        "server itself, not that of a gateway."
    )


def _fetch(remote: Remote, paths: Mapping[str, str]) -> tuple[dict[str, str], list[StatusError]]:
    pages, errors = {}, []
    for name, path in paths.items():
        try:
            pages[name] = remote.get(path)
        except StatusError as error:
            errors.append(error)
        except UnreachableError as error:
            if not pages:
                raise MachineError(
                    f"Cannot reach {remote.address}: {str(error).rstrip('.')}. Check the address, "
                    "and that the server has finished starting."
                ) from error
    return pages, errors

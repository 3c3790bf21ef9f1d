"""Gives `calibrate` each record together with the inputs of its prediction."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from profiler.architecture import Config, load_config
from profiler.architecture.config import hub_id_of
from profiler.core.errors import InputError
from profiler.core.readings import Deployment, Readings
from profiler.core.record import IncompleteStart, MeasuredStart, Record
from profiler.core.settings import Settings
from profiler.hardware import find_gpu
from profiler.records.infer import Overrides, infer_deployment, total_mismatch
from profiler.records.load import load_request, load_stored_config
from profiler.records.measurement_file import read_measurements, start_of_measurement
from profiler.store import RunFolder, read_record, record_files
from profiler.store.results import RECORD_FILE

AnyStart = MeasuredStart | IncompleteStart | str
"""A text is the reason why a start cannot be used, as the end of a sentence."""

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_INPUTS = ("model", "gpu", "engine_version")


@dataclass
class Gaps:
    """What the user supplies for many records at once. It never replaces what a record shows."""

    overrides: Overrides = field(default_factory=Overrides)
    compile_cache: str | None = None
    fetches_configs: bool = False
    _fetched: dict[str, Config | None] = field(default_factory=dict)

    def fetched_config(self, model: str) -> Config | None:
        hub_id = hub_id_of(model)
        if self.fetches_configs and _HUB_ID.fullmatch(hub_id) and hub_id not in self._fetched:
            self._fetched[hub_id] = None
            with suppress(InputError):  # private, or no longer there
                self._fetched[hub_id] = load_config(hub_id)
        return self._fetched.get(hub_id)


def load_measured_starts(paths: Iterable[Path], gaps: Gaps | None = None) -> Iterator[AnyStart]:
    """Yield the starts in results folders and measurement files."""
    gaps = gaps or Gaps()
    for path in dict.fromkeys(paths):
        if path.is_dir() or path.name == RECORD_FILE or not path.exists():
            for file in record_files(path):
                yield start_of_record(read_record(file), RunFolder(file.parent), gaps)
            continue
        for row in read_measurements(path):
            if isinstance(row, InputError):
                raise row
            yield start_of_measurement(row)


def start_of_record(record: Record, folder: RunFolder | None, gaps: Gaps) -> AnyStart:
    """`folder` is None for a record that was read from a log and not stored."""
    if record.is_simulated:
        return "it was simulated, and constants are fitted only to measurements."
    if record.was_shared:
        return "another process was using the GPU."
    limiting = next((each for each in record.ranks if each.rank == record.limiting_rank), None)
    figures = (limiting or record.observed).known()
    config = load_stored_config(folder) if folder else None
    if record.made_by == "run":
        request = load_request(folder, record) if folder else None
        if request is None:
            return "its evidence.json is missing."
        return MeasuredStart(record, request, config, figures)
    total = record.gpu_total_bytes
    if record.gpu and total and total_mismatch(record.gpu, total):
        return f"the engine saw another total than '{record.gpu}' has."
    deployment = _completed(record, config, gaps)
    unshown = tuple(name for name in deployment.assumed if name not in _INPUTS[1:])
    gpu = deployment.gpu
    known = {
        "model": deployment.config,
        "gpu": total or (gpu and _is_known(gpu)),
        "engine_version": deployment.version,
    }
    missing = tuple(name for name, value in known.items() if not value)
    if missing or deployment.request is None:
        may_be_fetched = not gaps.fetches_configs and _HUB_ID.fullmatch(hub_id_of(record.model))
        return IncompleteStart(record, missing, unshown, bool(may_be_fetched))
    return MeasuredStart(record, deployment.request, deployment.config, figures, unshown)


def _completed(record: Record, stored: Config | None, gaps: Gaps) -> Deployment:
    reported = Deployment(
        engine=record.engine,
        version=record.engine_version,
        model=record.model,
        gpu=record.gpu,
        gpu_total_bytes=record.gpu_total_bytes,
        backend=record.backend,
        settings=record.settings,
        extra_args=record.extra_args,
        assumed=tuple(name for name in record.assumed_settings if name not in _INPUTS),
    )
    shown = Readings(
        settings=dict(record.effective_settings),
        env=record.env | record.detected_env,
        compile_cache=record.compile_cache or gaps.compile_cache,
    )
    given = gaps.overrides
    # Where the arguments are listed, one that is absent is known to be at its default.
    has_no_arguments = "max_num_seqs" in reported.assumed
    unshown = {
        name: value
        for name, value in given.settings.given().items()
        if has_no_arguments or name in reported.assumed
    }
    given = replace(
        given, model=None, gpu=_gpu_for(record, given.gpu), settings=Settings.parse(unshown)
    )

    def inferred(config: Config | None) -> Deployment:
        return infer_deployment(reported, {"log": shown}, replace(given, config=config))

    if given.config and _same_name(gaps.overrides.model or "", record.model):
        return inferred(given.config)
    if stored and "model" not in record.assumed_settings:
        return inferred(stored)
    found = inferred(None)
    if found.config and "model" not in found.assumed:
        return found
    if fetched := gaps.fetched_config(record.model):
        return inferred(fetched)
    if not found.config and (config := stored or given.config):
        found = inferred(config)
        found.assumed += ("model",)
    return found


def _gpu_for(record: Record, given: str | None) -> str | None:
    """In a folder of logs from several cards, a total tells which ones are of another."""
    total = record.gpu_total_bytes
    if record.gpu and _is_known(record.gpu):
        return None
    return None if given and total and total_mismatch(given, total) else given


def _is_known(gpu: str) -> bool:
    with suppress(InputError):
        return bool(find_gpu(gpu))
    return False


def _same_name(given: str, logged: str) -> bool:
    return PurePath(given).name.lower() == PurePath(hub_id_of(logged)).name.lower()

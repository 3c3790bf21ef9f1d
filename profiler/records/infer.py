"""Infers the model, GPU and settings of an engine that kvscope did not start."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from profiler.architecture import Config, load_config, read_architecture
from profiler.architecture.config import cached_snapshot, hub_id_of, shipped_config, shipped_models
from profiler.core.build import is_version
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, sentence
from profiler.core.readings import Deployment, Readings
from profiler.core.request import CPU, Request
from profiler.core.settings import Settings
from profiler.core.units import GIB
from profiler.core.value_types import DEFAULT_ENGINE, Release, choose, parse_as
from profiler.engines.base.log_parser import RuleBasedReader
from profiler.engines.registry import all_engines, get_engine
from profiler.estimate import load_calibration
from profiler.hardware import find_gpu, split_count
from profiler.records.reconcile import combine

# The engine derives these from the model and the GPU, as the prediction will.
_RESOLVED_SETTINGS = ("quantization", "block_size", "load_format", "revision")
_UTILIZATION = "gpu_memory_utilization"
_SHARE_TOLERANCE = 0.003
"""A card's total differs a little between drivers."""


@dataclass(frozen=True)
class Overrides:
    """What the user supplies, such as `--gpu` and `--set`, where the evidence lacks it."""

    engine: str | None = None
    engine_version: str | None = None
    model: str | None = None
    config: Config | None = None
    gpu: str | None = None
    gpu_count: int | None = None
    settings: Settings = field(default_factory=Settings)
    calibration: Calibration | None = None

    @classmethod
    def parse(
        cls,
        *,
        engine: str | None = None,
        engine_version: str | None = None,
        model: str | Path | None = None,
        gpu: str | None = None,
        settings: Mapping[str, Any] | None = None,
        calibration: str | Path | None = None,
    ) -> "Overrides":
        """Validate the options, and load the files that they name. Raises InputError."""
        try:
            engine = engine and choose(engine, _readable_engines())
        except ValueError as error:
            raise InputError(f"--engine: {error}") from error
        try:
            version = engine_version and parse_as(Release, engine_version)
            given = (
                get_engine(DEFAULT_ENGINE)
                .arguments.read_settings(settings or {}, version)
                .redacted()
            )
        except ValueError as error:
            raise InputError(sentence(str(error))) from error
        count, gpu = split_count(gpu) if gpu else (None, None)
        name = str(model) if model else None
        config = load_config(name) if name else None
        constants = load_calibration(Path(calibration).expanduser()) if calibration else None
        return cls(engine, version, name, config, gpu, count, given, constants)

    @property
    def are_given(self) -> bool:
        return self != Overrides(engine=self.engine)


def _readable_engines() -> list[str]:
    """Return the engines that `import` or `attach` supports."""
    return [
        engine.name
        for engine in all_engines()
        if isinstance(engine.reader, RuleBasedReader) or engine.reader.status_pages
    ]


def infer_deployment(
    reported: Deployment, readings: Mapping[str, Readings], overrides: Overrides
) -> Deployment:
    """Complete what the engine reports with the user's overrides, and add the request to predict.

    A setting or a version that the engine states wins over an override.
    """
    combined, supplied = combine(readings), overrides.settings.given()
    shown = combined.settings
    length = {name: shown[name] for name in ("max_model_len",) if name in shown}
    backend = CPU if (overrides.gpu or "").lower() == CPU else reported.backend
    deployment = replace(
        reported,
        model=overrides.model or reported.model,
        version=reported.version or overrides.engine_version,
        gpu=None if backend == CPU else overrides.gpu or reported.gpu,
        backend=backend,
        settings={k: v for k, v in supplied.items() if k not in shown} | reported.settings | length,
        launched_settings=supplied,
        assumed=tuple(name for name in reported.assumed if name not in supplied),
        is_inferred=True,
        warnings=(*reported.warnings, *_conflicts(reported, shown, overrides)),
    )
    deployment.config = overrides.config or _find_config(deployment, supplied | shown)
    gpu = CPU if backend == CPU else _identify_gpu(deployment)
    deployment.notes += tuple(_unknown_gpu(overrides.gpu, deployment))
    if _UTILIZATION in deployment.assumed and (share := _utilization(deployment, readings)):
        deployment.launched_settings = {_UTILIZATION: share} | supplied
        deployment.assumed = tuple(name for name in deployment.assumed if name != _UTILIZATION)
    version = deployment.version or reported.likely_version
    needed = {"--model": deployment.config, "--gpu": gpu, "--engine-version": version}
    if reported.backend not in (None, "cuda", CPU):
        deployment.notes += (f"No prediction: {reported.backend} devices are not modelled.",)
    elif gpu and all(needed.values()):
        deployment.assumed += () if deployment.version else ("engine_version",)
        deployment.request = _request(deployment, combined, gpu, version)
    else:
        options = " and ".join(option for option, value in needed.items() if not value)
        deployment.notes += (f"For a prediction, give {options}.",)
    return deployment


def _utilization(deployment: Deployment, readings: Mapping[str, Readings]) -> float | None:
    """The logged budget gives it, if that is a whole percent of the card."""
    ranks = (rank for each in readings.values() for rank in each.ranks)
    budget = next(filter(None, (rank.budget_bytes for rank in ranks)), None)
    total = deployment.gpu_total_bytes
    with suppress(InputError):
        total = total or find_gpu(deployment.gpu or "").total_bytes
    if not (budget and total):
        return None
    share = round(budget / total, 2)
    return share if 0 < share <= 1 and abs(budget / total - share) < _SHARE_TOLERANCE else None


def _conflicts(
    reported: Deployment, shown: Mapping[str, object], overrides: Overrides
) -> Iterator[str]:
    is_same = is_version(overrides.engine_version or "", reported.version)
    stated = {**shown, "engine_version": None if is_same else reported.version}
    given = overrides.settings.given() | {"engine_version": overrides.engine_version}
    for name, value in given.items():
        if None not in (value, stated.get(name)) and stated[name] != value:
            yield f"{name} was given as {value}, but the engine says {stated[name]}, which counts."
    if count := overrides.gpu_count:
        used = Settings.parse(reported.settings | dict(shown)).device_count
        if used > count:
            yield f"The engine used {used} GPUs, but --gpu gives {count}. Check --gpu."
    named = shipped_config(reported.model or "")
    if overrides.config and named and _parameters(named) != _parameters(overrides.config):
        yield (
            f"The engine names {reported.model}, which differs from {overrides.model}. "
            "Check --model."
        )


def _parameters(config: Config) -> int | None:
    with suppress(InputError):
        return read_architecture(config).parameter_count
    return None


def _is_quantized(config: Config) -> bool:
    with suppress(InputError):
        return read_architecture(config).quantization is not None
    return True


def _request(deployment: Deployment, combined: Readings, gpu: str, version: str | None) -> Request:
    effective = deployment.launched_settings | combined.settings
    resolved = {name: value for name, value in effective.items() if name not in _RESOLVED_SETTINGS}
    if "quantization" in effective and not _is_quantized(deployment.config or {}):
        resolved["quantization"] = effective["quantization"]  # the config does not imply it
    return Request.model_construct(
        model=deployment.model or "unknown",
        gpu=gpu,
        gpu_total_bytes=None if gpu == CPU else deployment.gpu_total_bytes,
        engine=deployment.engine,
        engine_version=version,
        settings=Settings.parse(deployment.settings | resolved),
        env=combined.env,
        extra_args=deployment.extra_args,
        compile_cache=combined.compile_cache,
    )


def _find_config(deployment: Deployment, effective: Mapping[str, object]) -> Config | None:
    """Look only on this machine, since a log may name a private model."""
    model = deployment.model
    if model is None:
        return None
    hub_id = hub_id_of(model)
    folder = cached_snapshot(hub_id, None) or (Path(model) if model[0] in "/~" else None)
    with suppress(InputError):
        if config := shipped_config(hub_id) or (folder and load_config(str(folder))):
            return config
    name = hub_id.rstrip("/").rpartition("/")[2].lower()
    namesake = next((each for each in shipped_models() if each.lower().endswith(f"/{name}")), None)
    if namesake is None:
        return None
    config = shipped_config(namesake) or {}
    is_stored_quantized = "quantization" in effective.keys() - deployment.settings
    if is_stored_quantized and "quantization_config" not in config:
        return None  # a quantized copy that kept the name
    deployment.assumed += ("model",)
    deployment.notes += (f"The model is taken for {namesake} by its name; --model corrects that.",)
    return config


def _identify_gpu(deployment: Deployment) -> str | None:
    """Where no GPU is named, its total memory nearly identifies it and suffices to predict."""
    gpu, total = deployment.gpu, deployment.gpu_total_bytes
    if gpu is None and total is not None:
        deployment.assumed += ("gpu",)
        return f"{total / GIB:.2f}GiB"
    if gpu and total and (mismatch := total_mismatch(gpu, total)):
        deployment.warnings += (mismatch,)
    return gpu


def _unknown_gpu(given: str | None, deployment: Deployment) -> Iterator[str]:
    """With no total either, the note on the missing prediction says so."""
    total = deployment.gpu_total_bytes
    if given and total and deployment.gpu and find_gpu(given, total).compute_capability is None:
        yield f"The catalogue has no GPU '{given}', so only its total memory is known."


def total_mismatch(gpu: str, total_bytes: int) -> str | None:
    """A warning, if the card of this name has another size."""
    with suppress(InputError):
        usual = find_gpu(gpu).total_bytes
        if abs(usual / total_bytes - 1) > 0.05:
            return (
                f"The engine saw {total_bytes / GIB:.2f} GiB, but '{gpu}' has "
                f"{usual / GIB:.2f} GiB. Check --gpu."
            )
    return None

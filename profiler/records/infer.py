"""Works out the model, GPU and settings of an engine that we did not start."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from profiler.architecture import Config, load_config, read_architecture
from profiler.architecture.hub import cached_snapshot
from profiler.architecture.shipped import shipped_config, shipped_models
from profiler.core.constants import Calibration
from profiler.core.errors import InputError, sentence
from profiler.core.readings import Deployment
from profiler.core.request import CPU, Request
from profiler.core.settings import Settings
from profiler.core.units import GIB
from profiler.core.value_types import Release, one_of, parse_as
from profiler.estimate import load_calibration
from profiler.hardware import catalogue, find_gpu

_HUB_CACHE_FOLDER = re.compile(r"models--([\w.-]+?)--([\w.-]+)")
_LOG_ROUNDING_BYTES = 0.011 * GIB
# The engine derives these from the model and the GPU, as the prediction will.
_RESOLVED_SETTINGS = ("quantization", "block_size", "load_format", "revision")


@dataclass(frozen=True)
class Overrides:
    """What the user says where the evidence is silent."""

    engine: str | None = None
    engine_version: str | None = None
    model: str | None = None
    config: Config | None = None
    gpu: str | None = None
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
        """Raises InputError."""
        try:
            engine = engine and parse_as(Annotated[str, one_of("vllm", "tgi")], engine)
            version = engine_version and parse_as(Release, engine_version)
            given = Settings.parse(settings or {})
        except ValueError as error:
            raise InputError(sentence(str(error))) from error
        if gpu and gpu.lower() != CPU:
            find_gpu(gpu)
        name = str(model) if model else None
        config = load_config(name) if name else None
        constants = load_calibration(Path(calibration).expanduser()) if calibration else None
        return cls(engine, version, name, config, gpu, given, constants)

    @property
    def are_given(self) -> bool:
        return self != Overrides(engine=self.engine)


@dataclass
class Subject:
    model: str
    version: str | None
    gpu: str | None
    settings: dict[str, Any]
    """As asked for, with the length that the engine settled on."""
    effective_settings: dict[str, Any]
    config: Config | None = None
    request: Request | None = None
    assumed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def subject_of(deployment: Deployment, shown: Mapping[str, Any], overrides: Overrides) -> Subject:
    """`shown` is the settings as the engine resolved them."""
    supplied = overrides.settings.given()
    length = {name: shown[name] for name in ("max_model_len",) if name in shown}
    on_cpu = deployment.backend == CPU or (overrides.gpu or "").lower() == CPU
    subject = Subject(
        model=overrides.model or deployment.model or "unknown",
        version=deployment.version or overrides.engine_version,
        gpu=None if on_cpu else overrides.gpu or deployment.gpu,
        settings={k: v for k, v in supplied.items() if k not in shown} | deployment.asked | length,
        effective_settings=supplied | dict(shown),
        assumed=[name for name in deployment.unshown if name not in supplied],
    )
    stated = {**shown, "engine_version": deployment.version}
    subject.warnings += [
        f"{name} was given as {value}, but the engine says {stated[name]}, which counts."
        for name, value in (supplied | {"engine_version": overrides.engine_version}).items()
        if None not in (value, stated.get(name)) and stated[name] != value
    ]
    named = shipped_config(deployment.model or "")
    if overrides.config and named and _parameters(named) != _parameters(overrides.config):
        subject.warnings.append(
            f"The engine names {deployment.model}, which differs from {overrides.model}. "
            "Check --model."
        )
    subject.config = overrides.config or _config_at_hand(deployment.model, subject)
    gpu = CPU if on_cpu else _gpu(deployment, subject)
    version = subject.version or deployment.likely_version
    lacking = {"--model": subject.config, "--gpu": gpu, "--engine-version": version}
    if deployment.backend not in (None, "cuda", CPU):
        subject.notes.append(f"No prediction: {deployment.backend} devices are not modelled.")
    elif gpu and all(lacking.values()):
        subject.assumed += [] if subject.version else ["engine_version"]
        subject.request = _request(deployment, subject, gpu, version)
    else:
        options = " and ".join(option for option, value in lacking.items() if not value)
        subject.notes.append(f"For a prediction, give {options}.")
    return subject


def _parameters(config: Config) -> int | None:
    with suppress(InputError):
        return read_architecture(config).parameter_count
    return None


def _request(deployment: Deployment, subject: Subject, gpu: str, version: str | None) -> Request:
    resolved = {
        name: value
        for name, value in subject.effective_settings.items()
        if name not in _RESOLVED_SETTINGS
    }
    return Request.model_construct(
        model=subject.model,
        gpu=gpu,
        gpu_total_bytes=None if gpu == CPU else deployment.gpu_total_bytes,
        engine=deployment.engine,
        engine_version=version,
        settings=Settings.parse(subject.settings | resolved),
        env=deployment.env,
        extra_args=deployment.extra_args,
    )


def _config_at_hand(model: str | None, subject: Subject) -> Config | None:
    """It never asks the network: a log may name any model, a private one too."""
    if model is None:
        return None
    in_cache = _HUB_CACHE_FOLDER.search(model)
    hub_id = "/".join(in_cache.groups()) if in_cache else model
    folder = cached_snapshot(hub_id, None) or (Path(model) if model[0] in "/~" else None)
    with suppress(InputError):
        if config := shipped_config(hub_id) or (folder and load_config(str(folder))):
            return config
    name = hub_id.rstrip("/").rpartition("/")[2].lower()
    namesake = next((each for each in shipped_models() if each.lower().endswith(f"/{name}")), None)
    if namesake is None:
        return None
    config = shipped_config(namesake) or {}
    is_stored_quantized = "quantization" in subject.effective_settings.keys() - subject.settings
    if is_stored_quantized and "quantization_config" not in config:
        return None  # a quantized copy that kept the name
    subject.assumed.append("model")
    subject.notes.append(f"The model is taken for {namesake} by its name; --model corrects that.")
    return config


def _gpu(deployment: Deployment, subject: Subject) -> str | None:
    """A card's total nearly identifies it, and is most of what a prediction needs."""
    total = deployment.gpu_total_bytes
    if total is None or subject.gpu is not None:
        if total and subject.gpu:
            _check_total(subject, total)
        return subject.gpu
    cards = [
        gpu.name
        for gpu in catalogue()
        if -_LOG_ROUNDING_BYTES
        < total - gpu.total_bytes
        < gpu.total_spread_bytes + _LOG_ROUNDING_BYTES
    ]
    subject.assumed.append("gpu")
    return cards[0] if len(cards) == 1 else f"{total / GIB:.2f} GiB GPU"


def _check_total(subject: Subject, total: int) -> None:
    with suppress(InputError):
        usual = find_gpu(subject.gpu or "").total_bytes
        if abs(usual / total - 1) > 0.05:
            subject.warnings.append(
                f"The engine saw {total / GIB:.2f} GiB, but '{subject.gpu}' has "
                f"{usual / GIB:.2f} GiB. Check --gpu."
            )

"""Predict where the memory of one configuration goes, and apply the rules of thumb."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from profiler.api.arguments import OnMessage, ignore, optional_path, to_stderr
from profiler.architecture import checkpoint_bytes
from profiler.core.calibration import Calibration
from profiler.core.errors import InputError, KvscopeError, NotModelledError
from profiler.core.figures import Outcome
from profiler.core.files import read_json_lines
from profiler.core.prediction import Prediction, RiskKind
from profiler.core.request import Request
from profiler.core.units import GB
from profiler.core.value_types import DEFAULT_ENGINE
from profiler.deployments import is_deployment as is_deployment
from profiler.engines.base import CommandLine
from profiler.engines.base.model import Estimate as Modelled
from profiler.engines.base.model import Need
from profiler.engines.registry import ENGINES, all_engines, get_engine
from profiler.estimate import load_calibration, read_request
from profiler.estimate.prediction import architecture_of, estimate_of
from profiler.estimate.rules import kv_rule, parameter_rule, quoted_bytes_per_token
from profiler.reporting.layout import Section
from profiler.reporting.prediction import (
    checkpoint_section,
    explanation_sections,
    prediction_sections,
    rules_section,
)

if TYPE_CHECKING:
    from profiler.deployments.containers import Server

_PARAMETER_COUNT = re.compile(
    r"(\d{1,15}(?:\.\d{1,9})?(?:e\d{1,2})?) ?(b|billion|m|million|t|)", re.I
)
_ANY_GPU = "H100"
"""Used for the rules of thumb alone: neither they nor the bytes per token depend on the GPU."""
_SIMULATE_INSTEAD = "With --simulate, the engine's own code works it out, and needs no GPU."

_Predictor = Callable[[Request, Calibration], Modelled]


class EstimateOptions(NamedTuple):
    calibration: Path | None = None
    explain: bool = False
    rules: bool = False
    bits: int | None = None
    kv_quote: str | None = None
    fetch_headers: bool = False
    simulate: bool = False
    with_tables: bool = True
    """Without the prediction's tables, a long file of requests is answered faster."""
    on_message: OnMessage = ignore

    @property
    def wants_rules(self) -> bool:
        return bool(self.rules or self.bits or self.kv_quote)

    def quoted_kv_bytes(self, context: int | None) -> int | None:
        if self.kv_quote is None:
            return None
        per_token = quoted_bytes_per_token(self.kv_quote)
        if context is None or context < 0:
            raise InputError("--kv-quote needs a context length to scale to. Add --max-model-len.")
        return round(per_token * context)


class Estimate(NamedTuple):
    """One answer, as JSON data and as tables."""

    data: dict[str, Any]
    sections: list[Section]
    starts: bool = False


class FailedRequest(NamedTuple):
    error: KvscopeError
    message: str
    """The error, with its file and line."""


def predict(
    model: str | Path,
    gpu: str,
    *,
    engine: str | None = None,
    engine_version: str | None = None,
    gpu_total_bytes: int | str | None = None,
    compile_cache: str | None = None,
    env: Mapping[str, str] | None = None,
    workload: Mapping[str, Any] | None = None,
    calibration: str | Path | None = None,
    simulate: bool = False,
    **settings: Any,
) -> Prediction:
    """Predict one configuration. `gpu` may be `cpu`; settings have vLLM's argument names.

    With `simulate`, vLLM's own code is run on a simulated GPU, and installed first if need be.
    """
    request = {
        "model": str(model),
        "gpu": gpu,
        "gpu_total_bytes": gpu_total_bytes,
        "engine": engine,
        "engine_version": engine_version,
        "compile_cache": compile_cache,
        "env": env or {},
        "workload": workload,
        "settings": settings,
    }
    constants = load_calibration(optional_path(calibration))
    with _predictor(EstimateOptions(simulate=simulate, on_message=to_stderr)) as predictor:
        return predictor(read_request(request), constants).prediction


@contextmanager
def _predictor(options: EstimateOptions) -> Iterator[_Predictor]:
    if not options.simulate:
        yield _ask_the_model
        return
    if options.explain or options.wants_rules:
        raise InputError(
            "--explain and the rules of thumb show kvscope's formulas, which a simulation does "
            "not use. Leave out either them or --simulate."
        )
    from profiler.runner.simulate import Simulations

    with Simulations(options.on_message) as simulations:
        yield lambda request, calibration: Modelled(simulations.predict(request, calibration))


def _ask_the_model(request: Request, calibration: Calibration) -> Modelled:
    """Where it cannot answer in full, it points to a simulation."""

    def can_simulate() -> bool:
        return not request.on_cpu and get_engine(request.engine).simulator is not None

    try:
        found = estimate_of(request, calibration=calibration)
    except NotModelledError as error:
        if can_simulate():
            raise NotModelledError(f"{error} {_SIMULATE_INSTEAD}") from error
        raise
    prediction = found.prediction
    is_partial = prediction.warnings and (
        prediction.risk(RiskKind.UNMODELLED_MEMORY) or not architecture_of(request).is_exact
    )
    if is_partial and can_simulate():
        warnings = (*prediction.warnings, _SIMULATE_INSTEAD)
        reason = prediction.reason
        if reason and prediction.outcome is None:
            reason = f"{reason} {_SIMULATE_INSTEAD}"
        return found._replace(prediction=replace(prediction, reason=reason, warnings=warnings))
    return found


def request_fields(
    words: Sequence[str], engine: str | None, env: Mapping[str, str], **fields: str | None
) -> dict[str, Any]:
    """Return the fields of a request that a model's name or an engine's command line gives."""
    engine = _engine_named_in(words) if engine is None else engine
    line = parse_command(words, engine)
    given = {
        "model": line.model,
        **fields,
        "engine": engine,
        "settings": line.settings,
        "extra_args": line.extra_args,
        "env": {**line.env, **env},
    }
    return {name: value for name, value in given.items() if value}


def _engine_named_in(words: Sequence[str]) -> str | None:
    return next((each.name for each in all_engines() if each.is_own_command(words)), None)


def parse_command(words: Sequence[str], engine: str | None) -> CommandLine:
    """A wrong engine name is reported later, with the request's other faults."""
    name = (engine or "").strip().lower()
    return get_engine(name if name in ENGINES else DEFAULT_ENGINE).parse_command(words)


def estimate(fields: dict[str, Any], options: EstimateOptions) -> Estimate:
    """Answer one request. For the rules of thumb alone, it needs no GPU."""
    calibration = load_calibration(options.calibration)
    if "model" not in fields:
        raise InputError("Name a model, as in: kvscope estimate Qwen/Qwen3-8B --gpu h100")
    count = _parameter_count(fields["model"])
    if count is not None:
        request = read_request({"gpu": _ANY_GPU} | fields)
        return _rules_for_count(count, request, options, calibration)
    if "gpu" in fields:
        with _predictor(options) as predictor:
            return _estimate(read_request(fields), predictor, options, calibration)
    if not options.wants_rules:
        raise InputError("Name the GPU, as in --gpu h100, --gpu 24GiB or --gpu cpu.")
    request = read_request(fields | {"gpu": _ANY_GPU})
    found = estimate_of(request, calibration=calibration)
    if found.need is None:
        raise InputError(str(found.prediction.reason))
    return _rules_for_model(found.need, None, options, calibration)


def estimate_deployment(
    words: Sequence[str], env: Mapping[str, str], given: Mapping[str, Any], options: EstimateOptions
) -> Iterator[Estimate | FailedRequest]:
    """Answer for every server, and raise at the end if any failed. `given` wins over the files."""
    from profiler.api import deployments  # it loads the YAML library

    calibration, failed = load_calibration(options.calibration), 0
    servers = deployments.servers_of(words, env, given.get("engine_version"))
    with _predictor(options) as predictor:
        for server in servers:
            try:
                if isinstance(server, InputError):
                    raise server
                yield _estimate_server(server, given, predictor, options, calibration)
            except KvscopeError as error:
                where = "" if isinstance(server, InputError) else f"{server.where}: "
                if len(servers) == 1:
                    raise type(error)(f"{where}{error}") from error
                failed += 1
                yield FailedRequest(error, f"{where}{error}")
    if failed:
        raise InputError(f"{failed} of {len(servers)} servers have no prediction.")


def _estimate_server(
    server: "Server",
    given: Mapping[str, Any],
    predictor: _Predictor,
    options: EstimateOptions,
    calibration: Calibration,
) -> Estimate:
    from profiler.api.deployments import fields_of, within_its_limit

    def in_its_container(request: Request, constants: Calibration) -> Modelled:
        found = predictor(request, constants)
        return found._replace(prediction=within_its_limit(found.prediction, request, server))

    fields = fields_of(server) | {name: value for name, value in given.items() if value}
    if "gpu" not in fields:
        raise InputError("It does not name its GPU. Give it, as in --gpu h100.")
    answer = _estimate(read_request(fields), in_its_container, options, calibration, server.where)
    return answer._replace(data={"source": server.where} | answer.data)


def estimate_file(
    path: Path, defaults: dict[str, Any], options: EstimateOptions
) -> Iterator[Estimate | FailedRequest]:
    """Answer every line in order, and raise at the end if any failed."""
    calibration = load_calibration(options.calibration)
    total = failed = 0
    with _predictor(options) as predictor:
        for number, data in read_json_lines(path):
            total += 1
            try:
                if isinstance(data, InputError):
                    raise data
                request = read_request(_with_defaults(data, defaults))
                yield _estimate(request, predictor, options, calibration)
            except KvscopeError as error:
                failed += 1
                yield FailedRequest(
                    error, str(error) if error is data else f"{path}:{number}: {error}"
                )
    if not total:
        raise InputError(f"{path} has no request.")
    if failed:
        raise InputError(f"{failed} of {total} requests have no prediction.")


def _with_defaults(data: object, defaults: dict[str, Any]) -> object:
    if not isinstance(data, dict):
        return data
    merged = defaults | data
    for name in ("settings", "env"):
        if isinstance(data.get(name), dict):
            merged[name] = defaults.get(name, {}) | data[name]
    return merged


def _estimate(
    request: Request,
    predictor: _Predictor,
    options: EstimateOptions,
    calibration: Calibration,
    where: str | None = None,
) -> Estimate:
    found = predictor(request, calibration)
    prediction, need = found.prediction, found.need
    data = {"model": request.model} | prediction.to_dict()
    sections = prediction_sections(request.model, prediction, where) if options.with_tables else []
    if prediction.ranks:
        checkpoint = checkpoint_bytes(
            request.model, request.settings.revision, online=options.fetch_headers
        )
        data["checkpoint_bytes"] = checkpoint and checkpoint.tensor_bytes
        if checkpoint:
            sections.append(checkpoint_section(checkpoint, prediction))
        elif options.fetch_headers:
            options.on_message(f"The safetensors headers of {request.model} could not be read.")
    if options.explain and (explanation := explanation_sections(found.explain())):
        data["explanation"] = {section.title: section.rows for section in explanation}
        sections += explanation
    if options.wants_rules and need:
        rules = _rules_for_model(need, need.device_bytes, options, calibration)
        data |= rules.data
        sections += rules.sections
    return Estimate(data, sections, prediction.outcome is Outcome.OK)


def _parameter_count(model: str) -> int | None:
    match = _PARAMETER_COUNT.fullmatch(model)
    if match is None or Path(model).exists():
        return None
    return round(float(match[1]) * {"b": 1e9, "m": 1e6, "t": 1e12, "": 1}[match[2][:1].lower()])


def _rules_for_count(
    parameters: int, request: Request, options: EstimateOptions, calibration: Calibration
) -> Estimate:
    if not options.wants_rules or parameters < 1000:
        raise InputError("A parameter count, written as in 70B, is enough only for --rules.")
    bits = options.bits or (32 if request.settings.dtype == "float32" else 16)
    kv_bytes = options.quoted_kv_bytes(request.settings.max_model_len)
    remarks = (
        () if kv_bytes else ("For the KV rule, add --kv-quote 14GB/32k --max-model-len 128k.",)
    )
    section = rules_section(parameters, bits, kv_bytes, calibration, remarks=remarks)
    return Estimate(_rules_data(parameters, bits, kv_bytes), [section])


def _rules_for_model(
    need: Need, model_bytes: int | None, options: EstimateOptions, calibration: Calibration
) -> Estimate:
    bits = options.bits or need.bits
    kv_bytes = options.quoted_kv_bytes(need.context) or need.linear_kv_bytes
    remark = (
        f"This model's KV cache takes {need.kv_bytes_per_token:,} bytes a token: "
        f"{need.linear_kv_bytes / GB:,.1f} GB at {need.context:,} tokens."
    )
    section = rules_section(need.parameters, bits, kv_bytes, calibration, model_bytes, (remark,))
    data = _rules_data(need.parameters, bits, kv_bytes)
    data["rules"] |= {"kv_bytes_per_token": need.kv_bytes_per_token, "model_bytes": model_bytes}
    return Estimate(data, [section])


def _rules_data(parameters: int, bits: int, kv_bytes: int | None) -> dict[str, Any]:
    return {
        "rules": {
            "parameters": parameters,
            "bits": bits,
            "kv_bytes": kv_bytes,
            "parameter_rule_bytes": parameter_rule(parameters, bits),
            "kv_rule_bytes": None if kv_bytes is None else kv_rule(parameters, bits, kv_bytes),
        }
    }

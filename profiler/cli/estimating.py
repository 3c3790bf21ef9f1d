"""Answers the requests of `kvscope estimate`, and prints the answers."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from profiler.architecture import checkpoint_bytes
from profiler.cli.output import print_json, say, terminal_width
from profiler.core.constants import Calibration
from profiler.core.errors import InputError, KvscopeError
from profiler.core.json_lines import read_json_lines
from profiler.core.prediction import Need
from profiler.core.request import Request
from profiler.core.units import GB
from profiler.engines.vllm.sizing.problem import RefusedSettingsError
from profiler.engines.vllm.sizing.solution import solve
from profiler.estimate import predict, read_request
from profiler.estimate.prediction import problem_of, sizing_of
from profiler.estimate.rules import kv_rule, need_of, parameter_rule, quoted_bytes_per_token
from profiler.report.explanation import explanation_sections, steps_section
from profiler.report.layout import Section, to_text
from profiler.report.prediction import checkpoint_section, prediction_sections, rules_section

_PARAMETER_COUNT = re.compile(
    r"(\d{1,15}(?:\.\d{1,9})?(?:e\d{1,2})?) ?(b|billion|m|million|t|)", re.I
)
_ANY_GPU = "H100"
"""For the rules alone: neither they nor the bytes per token depend on the GPU."""

Answer = tuple[dict[str, Any], list[Section]]


class RuleInputs(NamedTuple):
    bits: int | None
    kv_quote: str | None

    def quoted_kv_bytes(self, context: int | None) -> int | None:
        if self.kv_quote is None:
            return None
        per_token = quoted_bytes_per_token(self.kv_quote)
        if context is None or context < 0:
            raise InputError("--kv-quote needs the context to scale it to. Add --max-model-len.")
        return round(per_token * context)


class View(NamedTuple):
    calibration: Calibration
    as_json: bool
    explain: bool
    rules: RuleInputs | None
    fetch_headers: bool

    def show(self, answer: Answer) -> None:
        data, sections = answer
        if self.as_json:
            print_json(data)
        else:
            print(to_text(sections, terminal_width()))


def answer_one(fields: dict[str, Any], view: View) -> None:
    if "model" not in fields:
        raise InputError("Name a model, as in: kvscope estimate Qwen/Qwen3-8B --gpu h100")
    count = _parameter_count(fields["model"])
    if count is not None:
        view.show(_rules_for_a_count(count, read_request({"gpu": _ANY_GPU} | fields), view))
    elif "gpu" in fields:
        view.show(_answer(read_request(fields), view))
    elif view.rules:
        request = read_request(fields | {"gpu": _ANY_GPU})
        need, _ = _details(request, view.calibration)
        if need is None:
            raise InputError(str(predict(request, calibration=view.calibration).reason))
        view.show(_rules_for_a_model(need, view, None))
    else:
        raise InputError("Name the GPU, as in --gpu h100, --gpu 24GiB or --gpu cpu.")


def answer_file(path: Path, defaults: dict[str, Any], view: View) -> None:
    """Every line gets an answer, in order. What the command line gives fills a line's gaps."""
    total = failed = 0
    for number, data in read_json_lines(path):
        total += 1
        try:
            if isinstance(data, InputError):
                raise data
            view.show(_answer(read_request(_with_defaults(data, defaults)), view))
        except KvscopeError as error:
            failed += 1
            say(str(error) if error is data else f"{path}:{number}: {error}")
            if view.as_json:
                print_json({"error": str(error)})
    if failed or not total:
        raise InputError(
            f"{failed} of {total} requests have no prediction."
            if total
            else f"{path} has no request."
        )


def _with_defaults(data: object, defaults: dict[str, Any]) -> object:
    if not isinstance(data, dict):
        return data
    merged = defaults | data
    for name in ("settings", "env"):
        if isinstance(data.get(name), dict):
            merged[name] = defaults.get(name, {}) | data[name]
    return merged


def _answer(request: Request, view: View) -> Answer:
    prediction = predict(request, calibration=view.calibration)
    data = {"model": request.model} | prediction.to_dict()
    sections = [] if view.as_json else prediction_sections(request.model, prediction)
    if prediction.ranks:
        checkpoint = checkpoint_bytes(
            request.model, request.settings.revision, online=view.fetch_headers
        )
        data["checkpoint_bytes"] = checkpoint and checkpoint.tensor_bytes
        if checkpoint:
            sections.append(checkpoint_section(checkpoint, prediction))
        elif view.fetch_headers:
            say(f"The safetensors headers of {request.model} could not be read.")
    if view.explain or view.rules:
        _add_details(request, view, (data, sections))
    return data, sections


def _details(request: Request, calibration: Calibration) -> tuple[Need | None, list[Section]]:
    """What one request needs, and the explanation. Refused settings have neither."""
    if request.engine != "vllm":
        sizing = sizing_of(request, calibration=calibration)
        return sizing.need, [steps_section("The sums", sizing.steps)] if sizing.steps else []
    try:
        solution = solve(problem_of(request), calibration)
    except RefusedSettingsError:
        return None, []
    return need_of(solution), explanation_sections(solution, calibration)


def _add_details(request: Request, view: View, answer: Answer) -> None:
    data, sections = answer
    need, explanation = _details(request, view.calibration)
    if view.explain and explanation:
        data["explanation"] = {section.title: section.rows for section in explanation}
        sections += explanation
    if view.rules and need:
        rules_data, rules_sections = _rules_for_a_model(need, view, need.device_bytes)
        data |= rules_data
        sections += rules_sections


def _parameter_count(model: str) -> int | None:
    match = _PARAMETER_COUNT.fullmatch(model)
    if match is None or Path(model).exists():
        return None
    return round(float(match[1]) * {"b": 1e9, "m": 1e6, "t": 1e12, "": 1}[match[2][:1].lower()])


def _rules_for_a_count(parameters: int, request: Request, view: View) -> Answer:
    inputs, settings = view.rules, request.settings
    if inputs is None or parameters < 1000:
        raise InputError("A parameter count, written as in 70B, is enough only for --rules.")
    bits = inputs.bits or (32 if settings.dtype == "float32" else 16)
    kv_bytes = inputs.quoted_kv_bytes(settings.max_model_len)
    remarks = (
        () if kv_bytes else ("For the KV rule, add --kv-quote 14GB/32k --max-model-len 128k.",)
    )
    section = rules_section(parameters, bits, kv_bytes, view.calibration, remarks=remarks)
    return _rules_data(parameters, bits, kv_bytes), [section]


def _rules_for_a_model(need: Need, view: View, ours: int | None) -> Answer:
    inputs = view.rules or RuleInputs(None, None)
    bits = inputs.bits or need.bits
    kv_bytes = inputs.quoted_kv_bytes(need.context) or need.linear_kv_bytes
    remark = (
        f"This model's KV cache takes {need.kv_bytes_per_token:,} bytes a token: "
        f"{need.linear_kv_bytes / GB:,.1f} GB at {need.context:,} tokens."
    )
    section = rules_section(need.parameters, bits, kv_bytes, view.calibration, ours, (remark,))
    data = _rules_data(need.parameters, bits, kv_bytes)
    data["rules"] |= {"kv_bytes_per_token": need.kv_bytes_per_token, "model_bytes": ours}
    return data, [section]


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

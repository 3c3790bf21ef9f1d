"""A plan's chosen option as something to run: a deployment, or a scenario that checks it."""

import io
import json
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from profiler.analysis.plan import SCENARIO, Candidate, PlanRequest
from profiler.analysis.plan.request import KUBERNETES
from profiler.core.errors import InputError
from profiler.core.redaction import Redactor, secrets_in
from profiler.core.request import Request
from profiler.core.variables import check_shell_name
from profiler.deployments.containers import Server
from profiler.deployments.kubernetes import deployment_and_service
from profiler.engines.base.planning import local_folder
from profiler.engines.registry import get_engine
from profiler.reporting.text import printable

_STEPS_TOGETHER = 16
_SAMPLE_LENGTHS = {"prompt_tokens": 384, "output_tokens": 128}


def emit(target: str, plan_request: PlanRequest, option: Candidate) -> str:
    for name in plan_request.request.env:
        check_shell_name(name)
    _refuse_secrets(plan_request.request)
    plan_request = plan_request._replace(concurrency=option.concurrency)
    if target == SCENARIO:
        return _verifying_scenario(plan_request, option)
    assert option.prediction is not None
    if target == KUBERNETES:
        return _manifests(plan_request, option)
    demand = plan_request.demand._replace(
        request=plan_request.request.replace(settings=option.settings)
    )
    return plan_request.planner.targets[target].write(demand, option.offer, option.prediction)


def _refuse_secrets(request: Request) -> None:
    words = (request.model, *request.extra_args)
    redactor = Redactor(request.env, words, hides_home=False)
    given = request.settings.given()
    safe_settings = redactor.values(given)
    hidden = [
        *secrets_in(request.env),
        *(safe for word, safe in zip(words, redactor.args(words), strict=True) if safe != word),
        *(name for name in given if safe_settings[name] != given[name]),
    ]
    if hidden:
        raise InputError(
            f"This would write a secret out, or a value that may be one ({hidden[0]}). "
            "Leave it out, and set it in the environment that you deploy from."
        )


def _manifests(plan_request: PlanRequest, option: Candidate) -> str:
    request = plan_request.request.replace(settings=option.settings)
    packaging = get_engine(request.engine).packaging
    if packaging is None or local_folder(request.model):
        raise InputError("A Pod loads its model from the Hub. Give the model's Hub id.")
    server = packaging.container(request, plan_request.concurrency)
    return _as_yaml(*deployment_and_service(request.model, server, option.offer))


def _as_yaml(*documents: dict[str, Any]) -> str:
    """Kubernetes reads YAML 1.1, in which more words need quotes."""
    yaml, text = YAML(), io.StringIO()
    yaml.version = (1, 1)
    yaml.dump_all([json.loads(json.dumps(each)) for each in documents], text)  # with no aliases
    return text.getvalue().replace("%YAML 1.1\n", "").replace("\n...\n", "\n").removeprefix("---\n")


def measuring_scenario(request: Request, server: Server) -> str:
    """It leaves out the flags that do not bear on memory, such as the port and the API key."""
    engine = get_engine(request.engine)
    assert engine.packaging is not None
    extra_args, is_kept = [], True
    for word in request.extra_args:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            is_kept = not (engine.packaging.is_harmless(flag) or engine.why_not_an_extra_arg(flag))
        extra_args += [word] * is_kept
    request = request.replace(extra_args=tuple(extra_args))
    _refuse_secrets(request)
    build = {"name": request.engine, "version": server.version}
    # kvscope installs a known release itself, which needs no container runtime.
    if server.image and not (server.version and engine.installer.package):
        build["image"] = server.image
    scenario = _scenario(request, {key: value for key, value in build.items() if value})
    scenario["workloads"] = [{"concurrency": count, **_SAMPLE_LENGTHS} for count in (1, 8, 32)]
    opening = (
        f"# It measures the server of {printable(server.where)}.\n"
        "# Change the workloads to resemble your traffic.\n"
    )
    return opening + _as_yaml(scenario)


def _scenario(request: Request, engine: Mapping[str, str | None]) -> dict[str, Any]:
    path = Path(request.model).expanduser()
    scenario = {
        "model": str(path.absolute()) if path.exists() else request.model,
        "engine": engine,
        "settings": request.settings.given(),
        "env": dict(request.env),
        "extra_args": list(request.extra_args),
    }
    return {key: value for key, value in scenario.items() if value}


def _verifying_scenario(plan_request: PlanRequest, option: Candidate) -> str:
    request, context, prediction = plan_request.request, plan_request.length, option.prediction
    assert prediction is not None
    engine = {"name": request.engine, "version": request.engine_version}
    if image := plan_request.planner.image(plan_request.demand.version):
        engine["image"] = image
    # The first request must still be decoding when the last one's prompt has been read.
    steps = ceil(plan_request.concurrency * context / prediction.settings["max_num_batched_tokens"])
    output_tokens = max(min(steps + _STEPS_TOGETHER, context // 2), 1)
    scenario = _scenario(request.replace(settings=option.settings), engine) | {
        "workload": {
            "concurrency": plan_request.concurrency,
            "prompt_tokens": context - output_tokens,
            "output_tokens": output_tokens,
        },
        "timeouts": {"startup": "1h", "workload": "1h"},
    }
    opening = (
        f"# Run this on {printable(option.offer.machine)}. The plan holds if the outcome is ok,\n"
        f"# with a concurrency of at least {int(option.requests_each):,} and nothing preempted.\n"
    )
    return opening + _as_yaml(scenario)

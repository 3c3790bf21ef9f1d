"""A plan's chosen option as something to run: a deployment, or a scenario that checks it."""

import io
from math import ceil
from pathlib import Path

from ruamel.yaml import YAML

from profiler.analysis.plan import SCENARIO, Candidate, PlanRequest
from profiler.core.errors import InputError
from profiler.core.redaction import Redactor, secrets_in
from profiler.core.request import Request
from profiler.core.variables import check_shell_name
from profiler.reporting.text import printable

_STEPS_TOGETHER = 16


def emit(target: str, plan_request: PlanRequest, option: Candidate) -> str:
    for name in plan_request.request.env:
        check_shell_name(name)
    _refuse_secrets(plan_request.request)
    if target == SCENARIO:
        return _verifying_scenario(plan_request, option)
    assert option.prediction is not None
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
            f"--emit would write a secret out, or a value that may be one ({hidden[0]}). "
            "Leave it out, and set it in the environment that you deploy from."
        )


def _verifying_scenario(plan_request: PlanRequest, option: Candidate) -> str:
    request, context, prediction = plan_request.request, plan_request.context, option.prediction
    assert prediction is not None
    engine = {"name": request.engine, "version": request.engine_version}
    if image := plan_request.planner.image(plan_request.demand.version):
        engine["image"] = image
    # The first request must still be decoding when the last one's prompt has been read.
    steps = ceil(plan_request.concurrency * context / prediction.settings["max_num_batched_tokens"])
    output_tokens = max(min(steps + _STEPS_TOGETHER, context // 2), 1)
    path = Path(request.model).expanduser()
    scenario = {
        "model": str(path.absolute()) if path.exists() else request.model,
        "engine": engine,
        "settings": option.settings.given(),
        "env": dict(request.env),
        "extra_args": list(request.extra_args),
        "workload": {
            "concurrency": plan_request.concurrency,
            "prompt_tokens": context - output_tokens,
            "output_tokens": output_tokens,
        },
        "timeouts": {"startup": "1h", "workload": "1h"},
    }
    text = io.StringIO()
    text.write(
        f"# Run this on {printable(option.offer.title)}. The plan holds if the outcome is ok,\n"
        f"# with a concurrency of at least {int(option.requests):,} and nothing preempted.\n"
    )
    YAML().dump({key: value for key, value in scenario.items() if value}, text)
    return text.getvalue()

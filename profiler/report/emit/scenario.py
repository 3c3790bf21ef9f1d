"""A scenario that checks a plan's option on the real machine."""

import io
from math import ceil
from pathlib import Path

from ruamel.yaml import YAML

from profiler.analysis.plan import Question, Trial
from profiler.report.emit.commands import TGI_IMAGE
from profiler.report.text import printable

_STEPS_TOGETHER = 16


def verifying_scenario(question: Question, option: Trial) -> str:
    request, context, prediction = question.request, question.context, option.prediction
    assert prediction is not None
    engine = {"name": request.engine, "version": request.engine_version}
    if request.engine == "tgi":
        engine["image"] = f"{TGI_IMAGE}:{request.engine_version}"
    # The first request must still be decoding when the last one's prompt has been read.
    steps = ceil(question.concurrency * context / prediction.settings["max_num_batched_tokens"])
    output_tokens = max(min(steps + _STEPS_TOGETHER, context // 2), 1)
    path = Path(request.model).expanduser()
    scenario = {
        "model": str(path.absolute()) if path.exists() else request.model,
        "engine": engine,
        "settings": option.settings.given(),
        "env": dict(request.env),
        "extra_args": list(request.extra_args),
        "workload": {
            "concurrency": question.concurrency,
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

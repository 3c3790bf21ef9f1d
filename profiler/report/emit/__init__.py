"""A plan's chosen option, as something to run."""

from profiler.analysis.plan import Question, Trial
from profiler.core.errors import InputError
from profiler.core.redaction import Redactor
from profiler.core.request import Request
from profiler.report.emit.commands import tgi_command, vllm_command
from profiler.report.emit.sagemaker import sagemaker_script
from profiler.report.emit.scenario import verifying_scenario


def emit(target: str, question: Question, option: Trial) -> str:
    _refuse_secrets(question.request)
    writers = {
        "vllm": vllm_command,
        "tgi": tgi_command,
        "sagemaker": sagemaker_script,
        "scenario": verifying_scenario,
    }
    return writers[target](question, option)


def _refuse_secrets(request: Request) -> None:
    words = (*(f"{name}={value}" for name, value in request.env.items()), *request.extra_args)
    shown = Redactor(request.env, words, hides_home=False).args(words)
    if hidden := [safe for word, safe in zip(words, shown, strict=True) if safe != word]:
        raise InputError(
            f"--emit would write a secret out ({hidden[0]}). Leave it out, and set it in the "
            "environment that you deploy from."
        )

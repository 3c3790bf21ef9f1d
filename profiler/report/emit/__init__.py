"""A plan's chosen option, as something to run."""

from profiler.analysis.plan import Question, Trial
from profiler.report.emit.commands import tgi_command, vllm_command
from profiler.report.emit.sagemaker import sagemaker_script
from profiler.report.emit.scenario import verifying_scenario


def emit(target: str, question: Question, option: Trial) -> str:
    writers = {
        "vllm": vllm_command,
        "tgi": tgi_command,
        "sagemaker": sagemaker_script,
        "scenario": verifying_scenario,
    }
    return writers[target](question, option)

"""The inside of vLLM's memory model, for the tests that check its terms."""

from profiler.engines.vllm.sizing.formulas import pose
from profiler.estimate.prediction import architecture_of, gpu_of


def problem_of(request):
    return pose(request, architecture_of(request), gpu_of(request))

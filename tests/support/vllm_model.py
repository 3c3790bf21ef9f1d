"""The inside of vLLM's memory model, for the tests that check its terms."""

from profiler.engines.vllm.sizing.formulas import build_formulas
from profiler.estimate.prediction import architecture_of, gpu_of


def start_of(request):
    return build_formulas(request, architecture_of(request), gpu_of(request))

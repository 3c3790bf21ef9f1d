"""The two rules of thumb that people size hardware with. Both give a total for all GPUs."""

from profiler.core.errors import InputError
from profiler.core.prediction import Baselines, Need
from profiler.core.units import parse_bytes, parse_count
from profiler.engines.vllm.sizing.solution import Solution

PARAMETER_RULE_FACTOR = 1.2
KV_RULE_FACTOR = 1.05


def parameter_rule(parameters: float, bits: float, factor: float = PARAMETER_RULE_FACTOR) -> int:
    """parameters × 4 bytes ÷ (32 / bits) × 1.2. It knows nothing of context or batch."""
    return round(parameters * 4 / (32 / bits) * factor)


def kv_rule(parameters: float, bits: float, kv_bytes: float, factor: float = KV_RULE_FACTOR) -> int:
    """(weights + KV) × 1.05."""
    return round((parameters * bits / 8 + kv_bytes) * factor)


def quoted_bytes_per_token(quote: str) -> float:
    size, _, tokens = quote.partition("/")
    try:
        per_token = parse_bytes(size) / parse_count(tokens)
    except (ValueError, ZeroDivisionError):
        per_token = 0
    if per_token <= 0:
        raise InputError(f"--kv-quote takes a size and tokens, as in 14GB/32k; got {quote}.")
    return per_token


def baselines_of(need: Need) -> Baselines:
    return Baselines(
        model_bytes=need.device_bytes,
        parameter_rule_bytes=parameter_rule(need.parameters, need.bits),
        kv_rule_bytes=kv_rule(need.parameters, need.bits, need.linear_kv_bytes),
    )


def need_of(solution: Solution) -> Need:
    problem = solution.problem
    model, resolved, layout = problem.model, problem.resolved, problem.layout
    tp = resolved.tensor_parallel_size
    context = solution.pool.max_model_len if solution.pool else resolved.max_model_len
    blocks = layout.blocks_per_request(context)
    per_rank = [
        stage.problem.weights_bytes
        + sum(size for name, size in stage.sizes.items() if name != "cuda_graph_estimate_bytes")
        + blocks * stage.problem.block_bytes
        for stage in solution.stages
    ]
    on_line = {"fp8": 8, "bitsandbytes": 4}.get(problem.request.settings.quantization or "")
    stored_bits = model.quantization.weight_bits if model.quantization else on_line
    return Need(
        parameters=model.parameter_count,
        bits=stored_bits or 8 * resolved.element_bytes,
        context=context,
        kv_bytes_per_token=layout.unsplit_bytes_per_token,
        device_bytes=tp * sum(per_rank),
    )

"""The two rules of thumb that people size hardware with. Both give a total for all GPUs."""

from profiler.core.errors import InputError
from profiler.core.prediction import Baselines
from profiler.core.units import parse_bytes, parse_count
from profiler.engines.base.model import Need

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

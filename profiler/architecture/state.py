"""The layers that keep a state of fixed size instead of a KV cache."""

from collections.abc import Callable
from math import ceil

from profiler.architecture.keys import Keys
from profiler.architecture.model import StateSpace
from profiler.architecture.tensors import STATE, Dim, Tensor, Tensors, linear, norms, split, whole

_INPUT = ("mamba.in_proj", "mixer.in_proj", "conv.in_proj")
_OUTPUT = ("mamba.out_proj", "mixer.out_proj", "conv.out_proj", "linear_attn.out_proj")


def _state_dtype(keys: Keys) -> str | None:
    dtype = keys.text("mamba_ssm_dtype")
    if dtype not in ("", "auto", "float32", "float16", "bfloat16"):
        raise keys.fault("mamba_ssm_dtype", "float32, float16 or bfloat16")
    return None if dtype in ("", "auto") else dtype


def _mamba1(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden = keys.size("hidden_size")
    width, state = keys.size("mamba_expand") * hidden, keys.size("mamba_d_state")
    kernel, bias = keys.size("mamba_d_conv"), keys.flag("mamba_proj_bias")
    usual_rank = ceil(hidden / 16)
    is_auto = keys.raw("mamba_dt_rank") == "auto"
    step_rank = usual_rank if is_auto else keys.size("mamba_dt_rank", usual_rank)
    channels, selection = split(width), step_rank + 2 * state
    tensors = (
        linear(STATE, channels, whole(kernel), bias=keys.flag("mamba_conv_bias"))
        + linear(STATE, split(2 * width), whole(hidden), _INPUT, bias=bias)
        + linear(STATE, whole(selection), channels)
        + linear(STATE, channels, whole(step_rank), bias=True)
        + (Tensor(STATE, channels, whole(state), float32=True), Tensor(STATE, channels))
        + linear(STATE, whole(hidden), channels, _OUTPUT, bias=bias)
        + norms(selection, keys.has("attn_layer_period"))  # Jamba normalizes the selection
    )
    return StateSpace("mamba1", width, channels, kernel, state, _state_dtype(keys)), tensors


def _mamba2(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, heads = keys.size("hidden_size"), keys.size("mamba_n_heads")
    usual_size = keys.size("mamba_expand") * hidden // heads
    is_auto = keys.raw("mamba_d_head") == "auto"
    head_size = usual_size if is_auto else keys.size("mamba_d_head", usual_size)
    width, state, kernel = heads * head_size, keys.size("mamba_d_state"), keys.size("mamba_d_conv")
    channels = Dim(width, groups=keys.size("mamba_n_groups"), group_size=2 * state)
    projected, bias = channels._replace(split=2 * width + heads), keys.flag("mamba_proj_bias")
    tensors = (
        linear(STATE, channels, whole(kernel), bias=keys.flag("mamba_conv_bias"))
        + linear(STATE, projected, whole(hidden), _INPUT, bias=bias)
        + (Tensor(STATE, split(heads), float32=True), Tensor(STATE, split(2 * heads)))
        + linear(STATE, whole(hidden), split(width), _OUTPUT, bias=bias)
        + (Tensor(STATE, split(width)),)
    )
    mixer = StateSpace("mamba2", heads, channels, kernel, head_size * state, _state_dtype(keys))
    return mixer, tensors


def _gated_delta(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, kernel = whole(keys.size("hidden_size")), keys.size("linear_conv_kernel_dim")
    heads, size = keys.size("linear_num_value_heads"), keys.size("linear_value_head_dim")
    key_heads, key_size = keys.size("linear_num_key_heads"), keys.size("linear_key_head_dim")
    channels = Dim(heads * size, groups=key_heads, group_size=2 * key_size)
    projected = channels._replace(split=2 * heads * size)
    tensors = (
        linear(STATE, channels, whole(kernel))
        + linear(STATE, projected, hidden, ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_qkv"))
        + linear(STATE, split(2 * heads), hidden)
        + (Tensor(STATE, split(heads)), Tensor(STATE, split(heads), float32=True))
        + norms(size)
        + linear(STATE, hidden, split(heads * size), _OUTPUT)
    )
    mixer = StateSpace("gated_delta", heads, channels, kernel, size * key_size, _state_dtype(keys))
    return mixer, tensors


def _short_conv(keys: Keys) -> tuple[StateSpace, Tensors]:
    hidden, kernel = keys.size("hidden_size"), keys.size("conv_L_cache", 3)
    bias = keys.flag("conv_bias")
    tensors = (
        linear(STATE, split(hidden), whole(kernel), bias=bias)
        + linear(STATE, split(3 * hidden), whole(hidden), _INPUT, bias=bias)
        + linear(STATE, whole(hidden), split(hidden), _OUTPUT, bias=bias)
    )
    return StateSpace("short_conv", hidden, split(hidden), kernel, 0), tensors


STATE_READERS: dict[str, Callable[[Keys], tuple[StateSpace, Tensors]]] = {
    "mamba1": _mamba1,
    "mamba2": _mamba2,
    "gated_delta": _gated_delta,
    "short_conv": _short_conv,
}

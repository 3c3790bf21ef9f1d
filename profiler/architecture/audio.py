"""The audio towers of multimodal models, with their projectors."""

from collections.abc import Callable

from profiler.architecture.keys import LARGEST_COUNT, Keys
from profiler.architecture.tensors import AUDIO, Tensors, linear, norms, whole

_GEMMA4 = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}
_GEMMA4 |= {"conv_kernel_size": 5, "output_proj_dims": 1536}


def _matrix(rows: int, columns: int, bias: bool = False) -> Tensors:
    return linear(AUDIO, whole(rows), whole(columns), bias=bias)


def _gemma4(config: Keys, text_hidden: int) -> Tensors:
    """A Conformer, which every rank holds in full."""
    audio = config.section("audio_config").with_defaults(_GEMMA4)
    hidden, outputs = audio.size("hidden_size"), audio.size("output_proj_dims")
    channels = audio.numbers("subsampling_conv_channels") or [128, 32]
    if len(channels) != 2 or not all(0 < each <= LARGEST_COUNT for each in channels):
        raise audio.invalid("subsampling_conv_channels", "two positive numbers")
    first, second = channels
    subsampling = _matrix(first, 9) + _matrix(second, 9 * first) + norms(first + second, 1, AUDIO)
    subsampling += _matrix(hidden, first // 4 * second)
    layer = (
        (_matrix(4 * hidden, hidden) + _matrix(hidden, 4 * hidden)) * 2
        + _matrix(hidden, hidden) * 5
        + _matrix(2 * hidden, hidden)
        + _matrix(hidden, hidden)
        + _matrix(hidden, audio.size("conv_kernel_size"))
        + norms(9 * hidden + hidden // audio.size("num_attention_heads"), 1, AUDIO)
    )
    layers = layer * audio.size("num_hidden_layers", most=LARGEST_COUNT)
    return subsampling + layers + _matrix(outputs, hidden, True) + _matrix(text_hidden, outputs)


AUDIO_TOWERS: dict[str, Callable[[Keys, int], Tensors]] = {"gemma4": _gemma4}
"""By `model_type`."""

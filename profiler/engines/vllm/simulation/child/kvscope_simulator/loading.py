"""Loads a model without its weights, and without the files that a bare config lacks."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from .imports import after_import

_READS_NAMES = "get_safetensors_params_metadata"


@after_import("vllm.model_executor.model_loader.dummy_loader")
def _make_random_weights_on_the_gpu(module: Any) -> None:
    """0.19 would fill host memory with the weights that it quantizes while it loads them."""
    load = module.DummyModelLoader.load_weights

    def load_on_gpu(*args: Any, **kwargs: Any) -> Any:
        with torch.device("cuda"):
            return load(*args, **kwargs)

    module.DummyModelLoader.load_weights = load_on_gpu


@after_import("vllm.model_executor.models.registry")
def _inspect_models_in_this_process(registry: Any) -> None:
    """vLLM imports a model's class in a new process, which would have no simulated GPU."""
    registry._run_in_subprocess = lambda inspect: inspect()


def skip_media_inputs() -> None:
    """Replace the check for images and audio, whose dummy inputs need the processor's files.

    The encoder is still built, but the profile run does not use it.
    """
    from vllm.config import ModelConfig
    from vllm.multimodal.registry import MultiModalRegistry

    ModelConfig._supports_multimodal_inputs = lambda self: False
    MultiModalRegistry.supports_multimodal_inputs = lambda self, model_config: False


def assume_quantized_projections(on_use: Callable[[], None]) -> None:
    """Replace the reading of tensor names, from which GPTQ and AWQ learn what is quantized.

    With no names, vLLM would build every GPTQ layer unquantized and say nothing.
    """
    from vllm.model_executor.layers import quantization

    def tensor_names(*args: Any, **kwargs: Any) -> dict[str, Any]:
        on_use()
        return {"_proj.qweight": {"dtype": "I32"}}

    quantization.get_quantization_config("gptq")  # imports every method
    for name, module in list(sys.modules.items()):
        if name.startswith(quantization.__name__) and _READS_NAMES in vars(module):
            setattr(module, _READS_NAMES, tensor_names)

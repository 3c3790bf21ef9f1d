"""What a simulated start cannot see, from the calibration: context, NCCL, graphs, compilation."""

from contextlib import suppress
from math import prod
from typing import Any, NamedTuple, Self

from profiler.architecture import read_architecture
from profiler.architecture.model import Architecture
from profiler.architecture.model_folder import ModelFolder
from profiler.core.calibration import Calibration, Linear, Setup
from profiler.core.errors import InputError
from profiler.core.request import Request
from profiler.engines.base.simulation import Message
from profiler.engines.vllm.features import NO_FEATURES
from profiler.engines.vllm.sizing.activation import VISION_ENCODER, Stage
from profiler.engines.vllm.sizing.defaults import Resolved, resolve
from profiler.engines.vllm.sizing.formulas import setup_of
from profiler.engines.vllm.sizing.overheads import Overheads, overheads_of, size_of
from profiler.hardware import Gpu

_IMAGE_INPUTS = ("pixels", "image tokens")


class Calibrated(NamedTuple):
    summary: Message
    """What vLLM resolved the request to."""
    resolved: Resolved
    setup: Setup
    calibration: Calibration
    stages: list[Overheads]
    lacks_processor: bool
    """A real profile run would encode images, and this one cannot."""
    has_encoder_formula: bool

    @classmethod
    def of(
        cls,
        request: Request,
        gpu: Gpu,
        folder: ModelFolder,
        summary: Message,
        calibration: Calibration,
    ) -> Self:
        model = _architecture(request, folder, summary)
        given = {k: v for k, v in summary["settings"].items() if k in Resolved._fields}
        given["cudagraph_capture_sizes"] = tuple(given["cudagraph_capture_sizes"])
        resolved = _resolved(request, model, gpu)._replace(
            **given, is_compiled=summary["is_compiled"], is_extensible=summary["is_extensible"]
        )
        has_graphs = bool(resolved.cudagraph_capture_sizes) and not resolved.is_extensible
        resolved = resolved._replace(estimates_graphs=has_graphs)  # vLLM decides whether it asks
        # NCCL's buffers for data, expert and context parallelism are taken as those for TP.
        ranks = summary["communicating_ranks"] // len(summary["stages"])
        resolved = resolved._replace(communicating_ranks=ranks)
        is_cold = request.compile_cache != "warm"
        stages = [
            overheads_of(Stage(model, resolved, range(*layers), is_cold))
            for layers in summary["stages"]
        ]
        setup = setup_of(resolved)
        lacks_processor = summary["takes_media"] and not folder.has_processor
        has_formula = bool(model.vision and model.vision.tokens_per_item)
        return cls(summary, resolved, setup, calibration, stages, lacks_processor, has_formula)

    @property
    def overheads(self) -> list[dict[str, int]]:
        """For each pipeline stage, the bytes that the simulated worker adds."""
        return [self._overheads(stage) for stage in self.stages]

    def _overheads(self, stage: Overheads) -> dict[str, int]:
        peaks = stage["activation_bytes"]
        unseen = ["cold compile", *([VISION_ENCODER] if self.lacks_processor else [])]
        (non_torch,) = stage["non_torch_bytes"]
        warmup = [each._replace(exact={}) for each in stage.get("warmup_bytes", ())]
        held = [size for name, size in peaks[0].exact.items() if name in _IMAGE_INPUTS]
        return {
            "context": self._largest(stage["context_bytes"]),
            # The exact terms of these two are tensors, which the simulation allocates itself.
            "non_torch": self._largest([non_torch._replace(exact={})]),
            "warmup": size_of("warmup_bytes", warmup, self.calibration, self.setup),
            "graphs": self._largest(stage.get("cuda_graph_bytes", ())),
            "graph_estimate": self._largest(stage.get("cuda_graph_estimate_bytes", ())),
            "activation": self._largest(peaks),
            "least_activation": self._largest([each for each in peaks if each.label in unseen]),
            "held_in_profile": sum(map(prod, held)) if self.lacks_processor else 0,
        }

    def _largest(self, formulas: list[Linear] | tuple[Linear, ...]) -> int:
        return max([0, *(each.evaluate(self.calibration, self.setup) for each in formulas)])


def _resolved(request: Request, model: Architecture, gpu: Gpu) -> Resolved:
    """vLLM has taken the arguments, so one that our tables cannot read is no fault."""
    with suppress(InputError):
        return resolve(request, model, gpu)
    return resolve(request, model, gpu, NO_FEATURES)


def _architecture(request: Request, folder: ModelFolder, summary: Message) -> Architecture:
    """For a model that our tables cannot read, a dense one of its depth and width."""
    layers = summary["stages"][-1][1]
    with suppress(InputError):
        model = read_architecture(folder.config, request.settings.hf_overrides)
        if len(model.layers) == layers:
            return model
    dense: dict[str, Any] = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": summary["hidden_size"],
        "intermediate_size": 4 * summary["hidden_size"],
        "vocab_size": summary["vocab_size"],
        "num_attention_heads": 1,
        "max_position_embeddings": summary["settings"]["max_model_len"],
    }
    return read_architecture(dense)

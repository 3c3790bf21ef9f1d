"""Predicts the memory of one batch in plain Transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from packaging.version import Version

from profiler.architecture import Architecture
from profiler.architecture.model import Moe
from profiler.core.calibration import Calibration
from profiler.core.figures import Figures, Outcome, RankFigures
from profiler.core.prediction import Prediction
from profiler.core.request import CPU, Request
from profiler.core.units import GIB, MIB, format_bytes
from profiler.engines.base.model import (
    Accounting,
    Estimate,
    Explanation,
    Headroom,
    MemoryModel,
    Need,
)
from profiler.engines.transformers.job import PINNED_RELEASE, Job, job_of, with_workload
from profiler.engines.transformers.tensors import (
    Activation,
    activation_of,
    attention_layers,
    cache_elements,
    not_modelled,
    parameter_bytes,
    rope_bytes,
    token_elements,
)
from profiler.hardware import Gpu

if TYPE_CHECKING:
    from profiler.core.record import Record

_CHECKED = """
    arcee bloom cohere cohere2 ernie4_5 exaone4 falcon gemma gemma2 gemma3_text glm glm4 gpt2
    gpt_neox gpt_oss granite granitemoe hunyuan_v1_dense llama llama4_text ministral ministral3
    mistral mixtral mpt nemotron olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
    seed_oss smollm3 stablelm starcoder2
"""
CHECKED_FAMILIES = frozenset(_CHECKED.split())
"""Their parameters and cache equal a real run's to the byte. No other is predicted."""

_FIRST_RELEASE_WITH_WINDOWS = Version("4.56")
_BUFFER_SLACK_BYTES = MIB
_OUTSIDE_TORCH_BYTES = 100 * MIB, 512 * MIB, GIB
"""The CUDA context and libraries: the least, the usual and the most that is assumed."""


class _Range(NamedTuple):
    low: int
    high: int


class TransformersModel(MemoryModel):
    def accounting(self, record: "Record") -> Accounting:
        return Accounting(reserves_pool=False, always_states_graph_bytes=True)

    def predict(
        self, request: Request, model: Architecture, gpu: Gpu | None, calibration: Calibration
    ) -> Estimate:
        """Nothing here is fitted, so `calibration` goes unused."""
        settings = with_workload(request.settings, request.all_workloads)
        job = job_of(settings, request.extra_args, gpu is not None)
        version = request.engine_version or PINNED_RELEASE
        dtype = model.dtype if settings.dtype in (None, "auto") else settings.dtype
        resolved = {"max_num_seqs": job.batch, "max_model_len": job.length, "dtype": dtype}
        head = Prediction(
            outcome=Outcome.INVALID_SETTINGS,
            predicted=Figures(),
            engine_version=version,
            gpu=gpu.name if gpu else CPU,
            gpu_total_bytes=gpu.total_bytes if gpu else None,
            settings=settings.given() | resolved,
        )
        if (longest := model.context.stated) and job.length > longest:
            reason = f"The model has {longest} positions. Lower max_model_len to that."
            return Estimate(replace(head, reason=reason))
        _refuse_what_is_not_modelled(model, job, version)

        layers, element_bytes = attention_layers(model), 4 if dtype == "float32" else 2
        parameters = parameter_bytes(model, element_bytes, job.quantization)
        weights = parameters + rope_bytes(model)
        sequence = cache_elements(layers, job.length) * element_bytes
        activation = activation_of(model, layers, job, element_bytes, gpu)
        figures = Figures(
            weights_bytes=weights,
            activation_bytes=activation and activation.size,
            kv_cache_bytes=job.batch * sequence,
            kv_cache_tokens=job.batch * job.length,
            max_concurrency=float(job.batch),
            kv_bytes_per_token=sum(map(token_elements, layers)) * element_bytes,
        )
        ranges = {
            "weights_bytes": _weights_range(model, parameters, weights, version),
            "kv_cache_bytes": _Range(job.batch * sequence, job.batch * sequence),
        } | ({"activation_bytes": _Range(activation.low, activation.high)} if activation else {})
        outcome, cause = _outcome(ranges, job, gpu, settings.gpu_memory_utilization)
        prediction = replace(
            head,
            outcome=outcome,
            reason=cause,
            predicted=figures,
            interval={name: (value, value) for name, value in figures.known().items()}
            | {name: (low, high) for name, (low, high) in ranges.items()},
            ranks=(RankFigures(rank=0, parameter_bytes=parameters, **vars(figures)),),
            warnings=tuple(_warnings(job, version, activation)),
        )
        need = None
        if alone := activation_of(model, layers, job._replace(batch=1), element_bytes, gpu):
            bits = {None: 8 * element_bytes, "int8": 8}.get(job.quantization, 4)
            total = weights + sequence + alone.size + (_OUTSIDE_TORCH_BYTES[1] if gpu else 0)
            need = Need(
                model.parameter_count, bits, job.length, figures.kv_bytes_per_token or 0, total
            )
        sums = Explanation("The sums", list(_steps(model, job, f"{dtype}", figures, gpu)))
        free = gpu and gpu.total_bytes - weights
        headroom = None if free is None else Headroom(loaded=free, activation=0, spare=free)
        return Estimate(prediction, need, headroom, explain=lambda: [sums])


def _refuse_what_is_not_modelled(model: Architecture, job: Job, version: str) -> None:
    if model.quantization:
        raise not_modelled(f"A checkpoint quantized with {model.quantization.method}")
    if model.vision or model.model_type != model.text_model_type:
        raise not_modelled(f"A multimodal model, such as {model.name},")
    if model.model_type not in CHECKED_FAMILIES:
        raise not_modelled(f"The architecture {model.name[:80]}")
    if job.quantization and any(isinstance(each.mlp, Moe) for each in model.distinct_layers):
        raise not_modelled("bitsandbytes on a mixture of experts")
    if job.quantization and model.model_type == "falcon":  # most of its layers are passed over
        raise not_modelled("bitsandbytes on Falcon")
    has_windows = any(each.window or each.chunk for each in attention_layers(model))
    if has_windows and Version(version) < _FIRST_RELEASE_WITH_WINDOWS:
        raise not_modelled(f"A sliding window before release {_FIRST_RELEASE_WITH_WINDOWS}")


def _weights_range(model: Architecture, parameters: int, weights: int, version: str) -> _Range:
    masks = 0
    if version != PINNED_RELEASE and model.model_type == "gpt2":
        masks = len(model.layers) * model.max_model_len**2  # older releases keep one per layer
    return _Range(parameters, weights + _BUFFER_SLACK_BYTES + masks)


def _outcome(
    ranges: dict[str, _Range], job: Job, gpu: Gpu | None, utilization: float | None
) -> tuple[Outcome | None, str | None]:
    """None unless the ends of the ranges agree."""
    if gpu is None:
        return Outcome.OK, None
    least, _, most = _OUTSIDE_TORCH_BYTES
    cap = round((utilization or 1) * gpu.total_bytes)
    room = _Range(min(cap, gpu.total_bytes - most), min(cap, gpu.total_bytes - least))
    low, high = map(sum, zip(*ranges.values(), strict=True))
    for outcome, what, needed in (
        (Outcome.OOM_LOAD, "The weights take", ranges["weights_bytes"].low),
        (Outcome.OOM_PROFILE, f"A batch of {job.batch} × {job.length} tokens takes", low),
    ):
        if needed > room.high:
            sizes = format_bytes(needed), format_bytes(max(0, room.high))
            return outcome, "{} at least {}, and torch has at most {}.".format(what, *sizes)
    return (Outcome.OK if "activation_bytes" in ranges and high <= room.low else None), None


def _warnings(job: Job, version: str, activation: Activation | None) -> Iterator[str]:
    if version != PINNED_RELEASE:
        yield f"The prediction is checked on Transformers {PINNED_RELEASE}, not {version}."
    if activation is None:
        yield "The activation is not predicted for a model with experts or unfused attention."
    elif activation.may_write_scores:
        yield (
            "In float32, or before Ampere, PyTorch may write out every attention score. "
            "The activation is then near the top of its interval."
        )
    if job.capture_sizes:
        yield "The cost of CUDA graphs is not predicted, and comes on top."


def _steps(
    model: Architecture, job: Job, dtype: str, figures: Figures, gpu: Gpu | None
) -> Iterator[tuple[str, str, str]]:
    packed = f"; the layers' matrices in {job.quantization} with scales" if job.quantization else ""
    formulas = {
        "weights": (
            f"{model.parameter_count:,} parameters in {dtype}{packed}",
            figures.weights_bytes,
        ),
        "KV cache": (
            f"{job.batch} × {job.length:,} tokens × {figures.kv_bytes_per_token:,} bytes, "
            "less what lies outside a layer's window",
            figures.kv_cache_bytes,
        ),
        "activation": (
            f"one layer's tensors for a prefill of {job.batch} × {job.prompt:,} tokens",
            figures.activation_bytes,
        ),
        "outside torch": (
            "the CUDA context and libraries, assumed",
            gpu and _OUTSIDE_TORCH_BYTES[1],
        ),
    }
    for term, (formula, result) in formulas.items():
        if result is not None:
            yield term, formula, format_bytes(result)

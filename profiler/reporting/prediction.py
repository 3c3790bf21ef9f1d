"""A prediction, as `kvscope estimate` prints it."""

from collections import Counter
from collections.abc import Iterable

from profiler.architecture import Checkpoint
from profiler.core.calibration import Calibration, Setup
from profiler.core.figures import LABELS, PART_OF, Outcome
from profiler.core.prediction import Prediction
from profiler.core.units import GB, format_bytes
from profiler.engines.base.model import Explanation
from profiler.engines.registry import get_engine
from profiler.estimate.rules import KV_RULE_FACTOR, PARAMETER_RULE_FACTOR, kv_rule, parameter_rule
from profiler.reporting.layout import Section, with_content
from profiler.reporting.text import show_figure, show_value

_ROWS = (
    "budget_bytes",
    "weights_bytes",
    "drafter_weights_bytes",
    "lora_bytes",
    "activation_bytes",
    "non_torch_bytes",
    "cuda_graph_bytes",
    "cuda_graph_estimate_bytes",
    "kv_cache_bytes",
    "drafter_kv_cache_bytes",
    "kv_bytes_per_token",
    "kv_cache_blocks",
    "kv_cache_tokens",
    "max_concurrency",
    "device_peak_bytes",
)
_OWN_LABELS = {
    "device_peak_bytes": "total in NVML",
    "max_concurrency": "full-length requests",
} | {part: f"of which {LABELS[part]}" for part in PART_OF}
SOURCES = {
    "simulation": "vLLM's code",
    "calibration": "calibration",
    "both": "both",
    "model": "kvscope's model",
}
ABOUT_BOTH = (
    "both: vLLM's code worked it out, with kvscope's figures for what cannot be simulated: the "
    "CUDA context, NCCL, CUDA graphs and compilation. Nothing here was measured."
)
_SHOWN_SETTINGS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "block_size",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "cudagraph_mode",
)


def prediction_sections(
    model: str, prediction: Prediction, where: str | None = None
) -> list[Section]:
    device = prediction.gpu or "unknown"
    if prediction.gpu_total_bytes:
        count = f"{len(prediction.ranks)} × " if len(prediction.ranks) > 1 else ""
        device = f"{count}{device} ({format_bytes(prediction.gpu_total_bytes)})"
    settings = prediction.settings
    shown = (f"{name}={show_value(settings[name])}" for name in _SHOWN_SETTINGS if name in settings)
    engine = f"{get_engine(prediction.engine).title} {prediction.engine_version or ''}".strip()
    if prediction.method == "simulation":
        engine += ", simulated"
    title, verdict = f"{model} on {device}, {engine}", _verdict(prediction)
    opening = [
        Section(f"{where}: {verdict}" if where else verdict),
        Section(title, lines=[" ".join(shown)]),
    ]
    details = [
        _figures(prediction),
        _stages(prediction),
        _kv_layout(prediction),
        Section("Warnings", lines=[each for each in prediction.warnings if each not in verdict]),
    ]
    return opening + with_content(details)


def _engine_count(prediction: Prediction) -> int:
    count: int = prediction.settings.get("data_parallel_size") or 1
    return count


def _verdict(prediction: Prediction) -> str:
    if prediction.outcome is None:
        return f"Whether it starts cannot be told. {prediction.reason or ''}".strip()
    if prediction.outcome is not Outcome.OK:
        return f"It does not start ({prediction.outcome}). {prediction.reason}"
    figures, length = prediction.predicted, prediction.settings.get("max_model_len")
    sentences = ["It starts."]
    if figures.kv_cache_tokens and figures.max_concurrency and length:
        pool = "Each engine's" if _engine_count(prediction) > 1 else "The"
        holds = f"{figures.max_concurrency:,.1f} requests of {length:,} tokens"
        # Some releases log a count of tokens that is not the capacity of a hybrid model.
        if abs(figures.kv_cache_tokens / length / figures.max_concurrency - 1) < 0.05:
            holds += f", or {figures.kv_cache_tokens:,} in all"
        sentences.append(f"{pool} KV cache holds {holds}.")
    if prediction.longest_context is not None:
        sentences.append(f"The longest context that fits is {prediction.longest_context:,} tokens.")
    return " ".join(sentences)


def _figures(prediction: Prediction) -> Section:
    known, rows = prediction.predicted.known(), []
    for name in filter(known.__contains__, _ROWS):
        if name in PART_OF and not known[name]:
            continue
        low, high = (show_figure(name, end) for end in prediction.interval[name])
        interval = "" if low == high else f"{low} to {high}"
        rows.append([_OWN_LABELS.get(name, LABELS[name]), show_figure(name, known[name]), interval])
        rows[-1] += [SOURCES[prediction.sources[name]]] if prediction.sources else []
    header = ["figure", "predicted", "90% interval", *(["from"] if prediction.sources else [])]
    lines = [ABOUT_BOTH] if "both" in prediction.sources.values() else []
    if (engines := _engine_count(prediction)) > 1:
        lines.append(f"The counts are those of each of the {engines} data-parallel engines.")
    return Section("Per device", header, rows, lines, text_columns=frozenset({0, 2, 3}))


def _kv_layout(prediction: Prediction) -> Section:
    backends = ", ".join(prediction.attention_backends)
    return Section(
        "KV cache groups",
        header=["kind", "groups", "layers in each", "tokens per block", "block size"],
        rows=[
            [
                group.kind,
                str(count),
                str(group.layers),
                f"{group.block_tokens:,}",
                format_bytes(group.block_bytes),
            ]
            for group, count in Counter(prediction.kv_layout).items()
        ],
        lines=[f"Attention backends: {backends}."] if backends else [],
        text_columns=frozenset({0}),
    )


def _stages(prediction: Prediction) -> Section:
    count = prediction.settings.get("pipeline_parallel_size") or 1
    engine = prediction.ranks[: len(prediction.ranks) // _engine_count(prediction)]
    stages = engine[:: max(len(engine) // count, 1)]
    names = ("weights_bytes", "activation_bytes", "kv_cache_bytes", "device_peak_bytes")
    return Section(
        "By pipeline stage",
        header=["stage", *(_OWN_LABELS.get(name, LABELS[name]) for name in names)],
        rows=[
            [str(index), *(show_figure(name, getattr(stage, name)) for name in names)]
            for index, stage in enumerate(stages if len(stages) > 1 else ())
        ],
    )


def explanation_sections(tables: Iterable[Explanation]) -> list[Section]:
    return [
        Section(each.title, each.header, each.rows, text_columns=frozenset({0, 1}))
        for each in tables
    ]


def checkpoint_section(checkpoint: Checkpoint, prediction: Prediction) -> Section:
    loaded = sum(rank.weights_bytes or 0 for rank in prediction.ranks)
    return Section(
        "Checkpoint against loaded weights",
        header=["in the files", "loaded, on all ranks", "difference"],
        rows=[
            [
                f"{checkpoint.tensor_bytes:,} B",
                f"{loaded:,} B",
                f"{loaded / checkpoint.tensor_bytes - 1:+.2%}",
            ]
        ],
        lines=["The file format costs nothing: a difference is dtype, padding, copies or buffers."],
    )


def _gb(size: float) -> str:
    return f"{size / GB:,.1f} GB"


def rules_section(
    parameters: int,
    bits: int,
    kv_bytes: int | None,
    calibration: Calibration,
    ours: int | None = None,
    remarks: tuple[str, ...] = (),
) -> Section:
    """`kv_bytes` is for the second rule, and `ours` the analytical model's answer."""
    weights = parameters * bits / 8
    first = f"{parameters / 1e9:,.4g} billion × 4 B ÷ (32 / {bits}) × {PARAMETER_RULE_FACTOR}"
    rows = [["parameter rule", first, _gb(parameter_rule(parameters, bits))]]
    if kv_bytes is not None:
        overhead = (weights + kv_bytes) * (KV_RULE_FACTOR - 1)
        second = (
            f"{weights / GB:,.1f} weights + {kv_bytes / GB:,.1f} KV + {overhead / GB:,.2f} (5%)"
        )
        rows.append(["KV rule", second, _gb(kv_rule(parameters, bits, kv_bytes))])
    if ours is not None:
        rows.append(["our model", "weights, overheads and one full-length request", _gb(ours)])
    fitted = [
        calibration.value(name, Setup("0")) for name in ("parameter_rule_factor", "kv_rule_factor")
    ]
    return Section(
        "Rules of thumb: memory on all GPUs together (1 GB is 10^9 bytes)",
        header=["rule", "sum", "total"],
        rows=rows,
        lines=[
            *remarks,
            f"Fitted to the calibration's runs, the factors {PARAMETER_RULE_FACTOR} and "
            f"{KV_RULE_FACTOR} become {fitted[0]:.2f} and {fitted[1]:.2f}.",
        ],
        text_columns=frozenset({0, 1}),
    )

"""vLLM's weights and KV arithmetic for dense models."""

from math import ceil

from profiler.architecture.config import Config
from profiler.architecture.dense import read_dense_model
from profiler.core.figures import Figures, Outcome
from profiler.core.request import Prediction, Request
from profiler.engines.vllm.releases import NEWEST_RELEASE, release_of, traits_of


def predict(request: Request, config: Config) -> Prediction:
    settings, traits = request.settings, traits_of(request.engine_version)
    model = read_dense_model(config | (settings.hf_overrides or {}))
    tp = settings.tensor_parallel_size or 1
    element = 4 if settings.dtype == "float32" else 2
    parameters = (
        model.layers * model.layer_parameters(tp)
        + (1 if model.tied_embeddings else 2) * model.embedding_parameters(tp)
        + model.hidden_size
    )
    is_native = release_of(request.engine_version or NEWEST_RELEASE).minor < 35
    rope = model.max_positions * model.head_size if is_native else 0
    per_token = model.layers * model.local_kv_heads(tp) * 2 * model.head_size * element
    figures = Figures(weights_bytes=(parameters + rope) * element, kv_bytes_per_token=per_token)
    if settings.kv_cache_memory_bytes is None:
        return Prediction(outcome=None, predicted=figures)
    block_size = settings.block_size or (128 if request.on_cpu else traits.block_size)
    blocks = settings.kv_cache_memory_bytes // (per_token * block_size)
    length = settings.max_model_len or model.max_positions
    concurrency = blocks / ceil(length / block_size)
    pool = {
        "kv_cache_bytes": blocks * block_size * per_token,
        "kv_cache_blocks": blocks,
        "kv_cache_tokens": int(concurrency * length),
        "max_concurrency": concurrency,
    }
    return Prediction(outcome=Outcome.OK, predicted=figures.model_copy(update=pool))

"""Starts that fail even at the kind end of the prediction's interval."""

from profiler.architecture import Config
from profiler.core.constants import Calibration
from profiler.core.figures import Outcome
from profiler.core.prediction import Prediction
from profiler.core.request import Request
from profiler.engines.registry import get_engine
from profiler.estimate.prediction import architecture_of
from profiler.estimate.run_request import predict_run

_CERTAIN = (
    Outcome.INVALID_SETTINGS,
    Outcome.OOM_LOAD,
    Outcome.OOM_PROFILE,
    Outcome.NO_MEMORY_FOR_CACHE,
    Outcome.KV_CACHE_TOO_SMALL,
)
"""The later failures turn on the CUDA context and on fragmentation, which have no interval."""
_CHARGES = ("weights_bytes", "activation_bytes", "non_torch_bytes", "cuda_graph_bytes")
_CHOSEN_BY_THE_CARD = ("max_num_seqs", "max_num_batched_tokens")


def why_hopeless(
    request: Request, config: Config | None, calibration: Calibration | None = None
) -> str | None:
    """None if it may start, or if the model cannot be sure."""
    version = request.engine_version
    if not (version and get_engine(request.engine).memory_model.has_measured_intervals(version)):
        return None
    prediction, _ = predict_run(request, config, calibration)
    if prediction is None or prediction.outcome not in _CERTAIN:
        return None
    if request.extra_args or not architecture_of(request, config).is_exact:
        return None  # a flag can make room that the model knows nothing of
    kinder, _ = predict_run(_with_more_room(request, prediction), config, calibration)
    if kinder is None or kinder.outcome not in _CERTAIN:
        return None
    return f"Predicted {prediction.outcome}, even at best. {prediction.reason}"


def _with_more_room(request: Request, prediction: Prediction) -> Request:
    """The same start on a card that is larger by all that the interval allows."""
    if prediction.gpu_total_bytes is None:
        return request
    known, interval = prediction.predicted.known(), prediction.interval
    lighter = sum(known[name] - interval[name][0] for name in _CHARGES if name in interval)
    pool = interval.get("kv_cache_bytes")
    gain = max(lighter, pool[1] - known["kv_cache_bytes"] if pool else 0)
    share = prediction.settings["gpu_memory_utilization"]
    return request.replace(
        gpu_total_bytes=prediction.gpu_total_bytes + round(gain / share),
        settings=request.settings.replace(
            **{name: prediction.settings[name] for name in _CHOSEN_BY_THE_CARD}
        ),
    )

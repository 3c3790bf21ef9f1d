"""The lines of TGI's log that we understand."""

import re
from collections.abc import Mapping

from profiler.core.figures import Outcome, Phase
from profiler.engines.base.log_format import LEVEL, LineRule, LogFormat, StartupStep

_LOADING = (Phase.STARTUP, Phase.LOAD)

RULES = (
    # Every release
    LineRule("Args {", r"(?:model_id|$)", step=StartupStep.ARGUMENTS),
    LineRule(
        "Starting check and download process for ", r"(?P<model>[\w./~-]{1,300})", is_fallback=True
    ),
    LineRule("Sharding model on ", "<<tensor_parallel_size>> processes"),
    LineRule("Starting shard", "(?:rank=|$)", Phase.LOAD, (Phase.STARTUP,)),
    LineRule("Waiting for shard to be ready", "", Phase.LOAD, (Phase.STARTUP,)),
    LineRule("Shard ready in", step=StartupStep.WEIGHTS),
    LineRule("Starting Webserver", "", Phase.PROFILE, _LOADING),
    LineRule("Warming up model", "$", Phase.PROFILE, _LOADING, step=StartupStep.WEIGHTS),
    LineRule("warmup{", r".{0,80}?max_prefill_tokens=<<max_num_batched_tokens>>", is_fallback=True),
    LineRule(
        "warmup{", r".{0,160}?max_total_tokens=(?:Some\()?<<max_model_len>>", is_fallback=True
    ),
    LineRule("Model does not support automatic max batch total tokens", states=("has_pool", "no")),
    LineRule("Inferred max batch total tokens: ", "<<kv_cache_tokens>>", must_match=True),
    LineRule(
        "Setting max batch total tokens to ",
        "<<kv_cache_tokens>>",
        Phase.WARMUP,
        step=StartupStep.POOL,
        must_match=True,
    ),
    LineRule("Connected", "$", Phase.IDLE, step=StartupStep.END),
    LineRule(
        "Not enough memory to handle ", "<<max_num_batched_tokens>> prefill", is_fallback=True
    ),
    LineRule("Not enough memory to handle `max_total_tokens=", "<<max_model_len>>"),
    LineRule("must be <= `max_batch_total_tokens`. Given: ", r"\d+ and <<smaller_pool>>"),
    # From 1.4
    LineRule(
        "Cuda Graphs are enabled for sizes ", r"(?P<sizes>\[[\d,]{1,999}\])", Phase.GRAPH_CAPTURE
    ),
    LineRule("Cuda Graphs are disabled", states=("cudagraph_mode", "NONE")),
    LineRule("Decode cuda graph warmup failed", states=("lacks_graphs", "yes")),
    # From 2.0
    LineRule("Default `max_input_tokens` to ", "<<max_input_tokens>>"),
    LineRule("Default `max_total_tokens` to ", "<<max_model_len>>"),
    LineRule("Default `max_batch_prefill_tokens` to ", "<<max_num_batched_tokens>>"),
    # From 2.4
    LineRule("compute for card ", r"(?P<gpu>[\w-]{1,80})"),
    LineRule(
        "KV-cache blocks: ",
        "<<first_shard_blocks>>, size: <<block_size>>",
        Phase.KV_ALLOCATION,
        step=StartupStep.POOL,
        must_match=True,
    ),
    LineRule("Maximum input tokens defaulted to ", "<<max_input_tokens>>"),
    LineRule("Maximum total tokens defaulted to ", "<<max_model_len>>"),
)


def _json_prefix(record: Mapping[str, object], level: str | None) -> str:
    """Return the prefix that TGI prints without --json-output."""
    target, spans = str(record.get("target")), record.get("spans")
    if not target.startswith("text_generation"):
        return ""
    context = "".join(
        f"{span.get('name')}{{{' '.join(f'{key}={value}' for key, value in span.items())}}}: "
        for span in (spans[:1] if isinstance(spans, list) else ())
        if isinstance(span, dict)
    )
    return f"{record.get('timestamp')} {level} {context[:250]}{target}: "


LOG_FORMAT = LogFormat(
    engine="tgi",
    rules=RULES,
    prefix=re.compile(
        rf"{LEVEL} (?:\S.{{0,300}}? )?text_generation_\w+(?:::\w+)*: (?:\S+\.rs:\d+: )?"
    ),
    json_prefix=_json_prefix,
    failures={
        "You need to decrease `--max-batch-": Outcome.OOM_PROFILE,
        "Not enough memory to handle `max_total_tokens=": Outcome.KV_CACHE_TOO_SMALL,
        "must be <= `max_batch_total_tokens`": Outcome.KV_CACHE_TOO_SMALL,
        "ArgumentValidation(": Outcome.INVALID_SETTINGS,
        "NotEnoughCUDADevices(": Outcome.INVALID_SETTINGS,
        "must be divisible by `num_shards`": Outcome.INVALID_SETTINGS,
        "is not compatible with sharding on": Outcome.INVALID_SETTINGS,
        "sharded is not supported for": Outcome.INVALID_SETTINGS,
        "error: unexpected argument '": Outcome.INVALID_SETTINGS,
        "error: invalid value '": Outcome.INVALID_SETTINGS,
    },
    traces={
        "Error when initializing model": Phase.LOAD,
        "failed to start": Phase.LOAD,
        "ShardCannotStart": Phase.LOAD,
        "Method Warmup encountered": Phase.PROFILE,
        "warmup{": Phase.PROFILE,
        "Warmup(Generation": Phase.PROFILE,
        "Method Prefill encountered": Phase.IDLE,
        "Method Decode encountered": Phase.IDLE,
        "ERROR batch{": Phase.IDLE,
        "Request failed during generation": Phase.IDLE,
    },
    secondary_errors=(
        "Error: Shard",
        "Error: Web",
        "Error: Backend(",
        "Error: Warmup(",
        "DownloadError",
    ),
    signature="text_generation_server/",
    error_numbers=(
        "max_total_tokens=<<max_model_len>>",
        "handle <<max_num_batched_tokens>> prefill tokens",
    ),
)

FIRST_RELEASES = {
    "prometheus_port": "3.3.0",
    "graceful_termination_timeout": "3.2.2",
    "enable_prefill_logprobs": "3.0.0",
    "kv_cache_dtype": "2.4.0",
    "usage_stats": "2.3.0",
    "disable_usage_stats": "2.2.0",
}
"""TGI does not log its version. These are arguments, each with the first release to have it."""

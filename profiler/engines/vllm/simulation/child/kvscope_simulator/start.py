"""One simulated start, from the flags of `vllm serve` to a report on each pipeline stage."""

import copy
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from vllm.distributed.utils import get_pp_indices
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore

from . import loading
from .dispatch import SimulatedOperations
from .executor import SimulatedExecutor
from .gpu import gpu
from .kv_plan import KvPlanner
from .stage import describe

Message = dict[str, Any]

_PARSER = make_arg_parser(FlexibleArgumentParser())
_NO_DRAFT_MODEL = (None, "ngram", "[ngram]", "ngram_gpu", "suffix")
_MEDIA = ("image", "video")


def simulate(job: Message, ask: Callable[[Message], Message]) -> Message:
    """`ask` sends kvscope a message, and returns its answer."""
    report: Message = {}
    planner = KvPlanner()
    try:
        _start(job, ask, report)
    except Exception as error:
        traceback.print_exc()
        report["failure"] = {
            "step": gpu.step,
            "error": describe(error),
            "is_refusal": isinstance(error, ValueError),
        }
    if executor := SimulatedExecutor.loaded:
        config, width = executor.vllm_config, executor.ranks_per_stage
        after_warmup = executor.answers.get("compile_or_warm_up_model", ())
        report |= {
            "stages": executor.collective_rpc("readings")[::width],
            "max_model_len": config.model_config.max_model_len,
            "block_size": config.cache_config.block_size,
            "blocks": config.cache_config.num_gpu_blocks,
            "blocks_after_warmup": [getattr(each, "num_kv_blocks", None) for each in after_warmup],
            "layout": planner.layout(width),
        }
    return report


def _start(job: Message, ask: Callable[[Message], Message], report: Message) -> None:
    if not job["has_processor"]:
        loading.skip_media_inputs()
    if job["lacks_tensor_names"]:
        loading.assume_quantized_projections(lambda: report.update(assumed_tensor_names=True))
    _PARSER.error = _refuse_flags
    arguments = _PARSER.parse_args(job["flags"])
    # These take no GPU memory, and need files that may not be at hand.
    vars(arguments).update(tokenizer=None, reasoning_parser="", reasoning_parser_plugin="")
    _fetch_draft_model(arguments, ask)
    asked = _resolve(arguments)
    SimulatedExecutor.overheads = ask({"resolved": _summary(asked)})["overheads"]
    SimulatedExecutor.captures_graphs = not asked.model_config.enforce_eager
    gpu.step = "load"
    # Neither Inductor nor the custom all-reduce can run here. Eager kernels and NCCL stand in.
    config = _resolve(arguments, enforce_eager=True, disable_custom_all_reduce=True)
    if not config.model_config.is_moe:  # vLLM runs such data-parallel engines apart from each other
        config.parallel_config.data_parallel_size = (
            config.parallel_config.data_parallel_size_local
        ) = 1
    with torch._C._AutoDispatchBelowAutograd(), SimulatedOperations():
        EngineCore(config, SimulatedExecutor, False)


def _fetch_draft_model(arguments: Any, ask: Callable[[Message], Message]) -> None:
    """This process has no network, so kvscope makes a folder for a drafter's files."""
    speculative = arguments.speculative_config or {}
    for holder, key in ((speculative, "model"), (vars(arguments), "spec_model")):
        if holder.get(key) not in _NO_DRAFT_MODEL:
            wanted = {"model": holder[key], "revision": speculative.pop("revision", None)}
            holder[key] = ask({"draft": wanted})["folder"]


def _refuse_flags(message: str) -> NoReturn:
    raise ValueError(message)


def _resolve(arguments: Any, **changes: Any) -> Any:
    arguments = copy.deepcopy(arguments)  # resolving changes the nested configs in place
    vars(arguments).update(changes)
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    return engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _summary(config: Any) -> Message:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    scheduler, compilation = config.scheduler_config, config.compilation_config
    layers, stages = model.get_total_num_hidden_layers(), parallel.pipeline_parallel_size
    media, mode = model.multimodal_config, compilation.cudagraph_mode.name
    sizes = () if mode == "NONE" else compilation.cudagraph_capture_sizes
    return {
        "architecture": model.architecture,
        "hidden_size": model.get_hidden_size(),
        "vocab_size": model.get_vocab_size(),
        "stages": [get_pp_indices(layers, index, stages) for index in range(stages)],
        "engines": parallel.data_parallel_size,
        "ranks_per_stage": parallel.world_size // stages,
        "communicating_ranks": parallel.world_size_across_dp
        if model.is_moe
        else parallel.world_size,
        "is_compiled": bool(compilation.mode),
        "is_extensible": bool(getattr(cache, "enable_extensible_kv_cache", False)),
        "takes_media": bool(media and any(map(media.get_limit_per_prompt, _MEDIA))),
        "settings": {
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "kv_cache_dtype": cache.cache_dtype,
            "tensor_parallel_size": parallel.tensor_parallel_size,
            "pipeline_parallel_size": stages,
            "max_model_len": model.max_model_len,
            "max_num_seqs": scheduler.max_num_seqs,
            "max_num_batched_tokens": scheduler.max_num_batched_tokens,
            "gpu_memory_utilization": getattr(
                cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization
            ),
            "enable_chunked_prefill": scheduler.enable_chunked_prefill,
            "enable_prefix_caching": cache.enable_prefix_caching,
            "cudagraph_mode": mode,
            "cudagraph_capture_sizes": sorted(sizes or ()),
        },
    }

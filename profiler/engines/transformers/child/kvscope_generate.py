"""Loads a model, generates with it and captures its decode graphs, then serves what it measured.

Each event is a log line, `kvscope: {JSON}`. It runs on Python 3.9 and Transformers 4.51 or later.
"""

from __future__ import annotations

import argparse
import copy
import gc
import inspect
import json
import logging
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
import transformers
from packaging.version import Version

_DTYPE_KEY = "dtype" if Version(transformers.__version__).release >= (4, 56) else "torch_dtype"
_CACHE_KEYS = ("cache", "past_key_values", "cache_params")
_SETTLE_S = 0.05
"""Memory is held still on both sides of a phase's line, so that it can be sampled from outside."""


class RefusedError(Exception):
    """The settings do not suit this model."""


def tell(**event: object) -> None:
    print(f"\nkvscope: {json.dumps(event)}", flush=True)  # a progress bar may have the line


def enter(phase: str, figures: dict[str, int]) -> None:
    time.sleep(_SETTLE_S)
    tell(phase=phase, figures=figures)
    time.sleep(_SETTLE_S)


def tensors_in(root: object) -> list[Any]:
    """Every tensor that can be reached, once. bitsandbytes keeps its scales in plain attributes."""
    seen, found, waiting = set(), {}, [root]
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found[item.data_ptr()] = item
        if isinstance(item, (dict, list, tuple)):
            waiting += item.values() if isinstance(item, dict) else item
        elif isinstance(item, torch.nn.Module) or not callable(item):
            waiting += getattr(item, "__dict__", {}).values()
    return [tensor for tensor in found.values() if tensor.numel()]


def cache_tensors(cache: object) -> list[Any]:
    return [tensor for tensor in tensors_in(cache) if tensor.ndim > 2]  # the rest are counters


def read_config(job: argparse.Namespace, source: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(job.model, **source)
    if job.hf_overrides:  # into the file's own keys, so that what follows from them changes too
        values, _ = config.get_config_dict(job.model, revision=job.revision)
        for key, value in job.hf_overrides.items():
            is_section = key in config.sub_configs and isinstance(values.get(key), dict)
            values[key] = values[key] | value if is_section else value
        config = type(config).from_dict(values)
        config.name_or_path = job.model
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    if longest and job.prompt + job.decode > longest:
        raise RefusedError(f"The model has {longest} positions. Lower max_model_len to that.")
    if getattr(config, "quantization_config", None) and (job.dummy or job.quantization):
        raise RefusedError("The checkpoint is quantized. Leave out quantization and load_format.")
    return config


def load_model(job: argparse.Namespace) -> Any:
    factory, trust = transformers.AutoModelForCausalLM, {"trust_remote_code": job.trust_remote_code}
    source = trust | {"revision": job.revision}
    config = read_config(job, source)
    dtype = getattr(torch, job.dtype, None) or getattr(config, _DTYPE_KEY) or torch.float32
    options = {_DTYPE_KEY: dtype}
    if job.quantization:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=job.quantization == "int8",
            load_in_4bit=job.quantization != "int8",
            bnb_4bit_quant_type="fp4" if job.quantization == "fp4" else "nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    if transformers.utils.is_accelerate_available():  # else the weights pass through the host
        options["device_map"] = {"": job.device}
    if not job.dummy:
        model = factory.from_pretrained(job.model, config=config, **source, **options)
    elif job.quantization:  # Transformers quantizes only while it reads a checkpoint
        with tempfile.TemporaryDirectory(prefix="kvscope-") as folder:
            factory.from_config(config, **trust, **{_DTYPE_KEY: dtype}).save_pretrained(folder)
            model = factory.from_pretrained(folder, **trust, **options)
    else:
        with torch.device(job.device):
            model = factory.from_config(config, **trust, **{_DTYPE_KEY: dtype})
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it would repack the 4-bit weights
            module.support_avx512bf16_for_cpu = False
    return (model if model.device.type == job.device else model.to(job.device)).eval()


def generate(model: Any, job: argparse.Namespace) -> Any:
    """Return the cache. The last new token never enters it, so one more is asked for."""
    # The checkpoint's own defaults could sample, stop early or compile.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=job.decode + 1, use_cache=True, return_dict_in_generate=True, pad_token_id=0
    )
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(1, vocabulary, (job.batch, job.prompt), device=job.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=None)
    if output.sequences.shape[1] != job.prompt + job.decode + 1:
        raise RuntimeError("The model stopped generating early.")
    return next((output[key] for key in _CACHE_KEYS if key in output), None)


@contextmanager
def allocator_peak(device: str, seen: dict[str, int]) -> Iterator[None]:
    """Sets `rise`, the most that torch's allocator held above its level on entry."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        seen["rise"] = torch.cuda.max_memory_allocated() - before
        return
    # The CPU's allocator keeps no statistics, but it tells the profiler of every block.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # operators would take far more memory
        yield
        torch.autograd._enable_record_function(True)
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
    level = seen["rise"] = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        level += event.nbytes()
        seen["rise"] = max(seen["rise"], level)


def decode_step(model: Any, cache: Any, batch: int) -> Callable[[], Any]:
    """One token for each sequence, with every input at a fixed address."""
    zeros = torch.zeros((batch, 1), dtype=torch.long, device=model.device)
    offered = {"position_ids": zeros, "cache_position": zeros[0], "use_cache": True}
    taken = inspect.signature(model.forward).parameters
    inputs = {name: value for name, value in offered.items() if name in taken}
    inputs[next(key for key in _CACHE_KEYS if key in taken)] = cache
    return lambda: model(input_ids=zeros, **inputs).logits


def static_caches(model: Any, job: argparse.Namespace) -> dict[int, Any]:
    """By capture size, largest first. All are views of one cache for the whole batch."""
    shape = {"max_batch_size": job.batch, "max_cache_len": job.prompt + job.decode}
    whole = transformers.StaticCache(model.config, device=model.device, dtype=model.dtype, **shape)
    decode_step(model, whole, job.batch)()  # the first step allocates it
    return {
        size: copy.deepcopy(whole, {id(each): each[:size] for each in cache_tensors(whole)})
        for size in sorted(job.capture, reverse=True)
    }


def capture_graphs(model: Any, caches: dict[int, Any]) -> list[object]:
    """Return what must stay alive for the graphs to be replayed."""
    pool, stream, held = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), list[object]()
    for size, cache in caches.items():
        step, graph = decode_step(model, cache, size), torch.cuda.CUDAGraph()
        cache.reset()  # a step moves its position on
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()  # libraries set themselves up per stream, which they cannot do in a capture
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            logits = step()
        cache.reset()
        graph.replay()  # the driver uploads a graph when it is first launched
        torch.cuda.synchronize()
        held += [graph, step, logits]
    return held


def device_bytes_in_use() -> int:
    """Without what torch has only cached."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def start_cuda(job: argparse.Namespace, figures: dict[str, int]) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"PyTorch {torch.__version__} cannot use the GPU. Set engine.command to a Python whose "
            "PyTorch is built for this driver, or CUDA_VISIBLE_DEVICES to '' to use the CPU."
        )
    figures["context_bytes"] = device_bytes_in_use()
    if job.utilization:
        torch.cuda.set_per_process_memory_fraction(job.utilization)
        figures["budget_bytes"] = int(job.utilization * torch.cuda.mem_get_info()[1])


def measure_graphs(model: Any, job: argparse.Namespace, answer: dict[str, Any]) -> object:
    try:
        caches = static_caches(model, job)
        before = device_bytes_in_use()
        enter("graph_capture", answer["figures"])
        graphs = capture_graphs(model, caches)
        answer["figures"]["cuda_graph_bytes"] = device_bytes_in_use() - before
    except Exception as error:  # such as a step that waits for the GPU; the other figures stand
        if out_of_memory(error):
            raise
        traceback.print_exc()
        answer["no_graphs"] = first_line(error.__context__ or error)
        return None
    return graphs


def measure(job: argparse.Namespace, answer: dict[str, Any]) -> object:
    """Fill in `answer`, and return what is to stay in memory."""
    figures, peak = answer["figures"], dict[str, int]()
    if job.device == "cuda":
        start_cuda(job, figures)
    enter("load", figures)
    model = load_model(job)
    figures["weights_bytes"] = sum(each.nbytes for each in tensors_in(model))
    figures["parameter_bytes"] = figures["weights_bytes"] - sum(
        {each.data_ptr(): each.nbytes for each in model.buffers()}.values()
    )
    answer["dtype"] = str(model.dtype).removeprefix("torch.")
    answer["attention"] = model.config._attn_implementation
    enter("profile", figures)
    with allocator_peak(job.device, peak):
        cache = generate(model, job)
    storages = (each.untyped_storage() for each in cache_tensors(cache))  # a window is a view
    if sizes := list({each.data_ptr(): each.nbytes() for each in storages}.values()):
        figures["kv_cache_bytes"] = sum(sizes)
        figures["activation_bytes"] = peak["rise"] - sum(sizes)
    answer["allocator_peak_bytes"] = figures["weights_bytes"] + peak["rise"]
    if job.device == "cpu":
        return model, cache
    answer["reserved_peak_bytes"] = torch.cuda.max_memory_reserved()
    del cache
    outside_torch = device_bytes_in_use() - torch.cuda.memory_reserved()
    figures["non_torch_bytes"] = outside_torch - figures["context_bytes"]
    enter("kv_allocation", figures)
    if job.capture:
        return model, measure_graphs(model, job, answer)
    # In fresh blocks, as a static cache is, so that runs with and without graphs compare.
    return model, [torch.zeros(size, dtype=torch.uint8, device=job.device) for size in sizes]


def out_of_memory(error: BaseException | None) -> BaseException | None:
    """The end of a capture, or a loader, may raise another error over it."""
    signs = ("out of memory", "can't allocate memory", "Cannot allocate memory", "ALLOC_FAILED")
    while error and not (isinstance(error, MemoryError) or any(s in str(error) for s in signs)):
        error = error.__cause__ or error.__context__
    return error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def serve(job: argparse.Namespace, answer: dict[str, Any]) -> None:
    body = json.dumps(answer, indent=2).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    enter("idle", answer["figures"])
    HTTPServer((job.host, job.port), Handler).serve_forever()


def parse_job(args: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    for name in ("device", "quantization", "revision", "host"):
        parser.add_argument(f"--{name}")
    for name in ("batch", "prompt", "decode", "port"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("dummy", "trust-remote-code"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--capture", type=int, nargs="+")
    parser.add_argument("--utilization", type=float)
    parser.add_argument("--hf-overrides", type=json.loads)
    return parser.parse_args(args)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that temporary files are removed
    job, answer = parse_job(sys.argv[1:]), dict[str, Any](figures={})
    tell(versions={"transformers": transformers.__version__, "torch": torch.__version__})
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast in every layer
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            _held = measure(job, answer)
    except Exception as error:
        traceback.print_exc()
        shortage = out_of_memory(error)
        kind = "memory" if shortage else "settings" if isinstance(error, RefusedError) else "other"
        tell(failure=kind, message=first_line(shortage or error))
        sys.exit(1)
    serve(job, answer)


if __name__ == "__main__":
    main()

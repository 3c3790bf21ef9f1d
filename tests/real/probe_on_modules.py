"""Prints the probe's answers for torch modules that are laid out as in vLLM's workers."""

import json
from types import SimpleNamespace as Fields

import torch
from kvscope_probe import Probe
from torch import nn

HIDDEN, VOCABULARY, PAGE_BYTES = 8, 100, 4096


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY, bias=False)
        self.layers = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN, bias=False) for _ in range(layers))


def answer(attribute, method="eagle", shared=(), reads_the_models_cache=False, rank=0, stages=1):
    model, drafter = Model(layers=3), Model(layers=1)
    for name in shared:
        setattr(drafter, name, getattr(model, name))
    if reads_the_models_cache:
        drafter.layers[0].kv_sharing_target_layer_name = "layers.2"
    layers = {f"layers.{n}": each for n, each in enumerate([*model.layers, *drafter.layers])}
    spec = Fields(
        num_kv_heads=1,
        block_size=16,
        page_size_bytes=PAGE_BYTES,
        max_memory_usage_bytes=lambda _: 10 * PAGE_BYTES,
    )
    worker = Probe()
    worker.rank, worker.device = rank, torch.device("cpu")
    worker.model_runner = Fields(
        get_model=lambda: model,
        kv_cache_config=Fields(kv_cache_groups=[Fields(layer_names=layers, kv_cache_spec=spec)]),
        **{attribute: Fields(model=drafter)},
    )
    worker.vllm_config = Fields(
        speculative_config=Fields(method=method),
        lora_config=None,
        parallel_config=Fields(world_size=stages, pipeline_parallel_size=stages),
        compilation_config=Fields(static_forward_context=layers),
    )
    return worker.kvscope_probe()


def cached_bytes():
    """The segments have the keys of `torch.cuda.memory_snapshot`."""
    import kvscope_probe

    keys = ("device", "segment_pool_id", "total_size", "allocated_size")
    segments = [(1, (0, 0), 100, 30), (1, (0, 0), 7, 0), (1, (0, 1), 900, 0), (0, (0, 0), 50, 0)]
    torch.cuda.memory_snapshot = lambda: [dict(zip(keys, each, strict=True)) for each in segments]
    return kvscope_probe._torch_cache_bytes(torch.device("cuda:1"))


if __name__ == "__main__":
    answers = {
        "first runner": answer("drafter"),
        "second runner": answer("speculator"),
        "shared": answer("speculator", shared=("embed_tokens", "lm_head")),
        "no cache": answer("speculator", reads_the_models_cache=True),
        "ngram": answer("drafter", method="ngram"),
        "first stage": answer("other", stages=2),
        "renamed": answer("other"),
        "cached": cached_bytes(),
    }
    print(json.dumps(answers))

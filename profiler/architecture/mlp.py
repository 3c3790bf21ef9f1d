"""The MLP of one layer, dense or a mixture of experts."""

from profiler.architecture.family import Family
from profiler.architecture.keys import Keys
from profiler.architecture.model import DenseMlp, Moe
from profiler.architecture.tensors import (
    EXPERTS,
    MLP,
    ROUTER,
    Tensor,
    Tensors,
    linear,
    split,
    whole,
)

_DENSE = ("mlp", "feed_forward", "mixer")
_ROUTED = (
    "mlp.experts.0",
    "block_sparse_moe.experts.0",
    "feed_forward.experts.0",
    "mixer.experts.0",
)
_SHARED = (
    "mlp.shared_expert",
    "mlp.shared_experts",
    "feed_forward.shared_expert",
    "mixer.shared_experts",
    "shared_mlp",
)


def _projections(
    keys: Keys, family: Family, hidden: int, width: int, parents: tuple[str, ...], experts: int = 0
) -> Tensors:
    part, bias = EXPERTS if experts else MLP, keys.flag(family.mlp_bias)
    up, down = (tuple(f"{name}.{end}" for name in parents) for end in ("up_proj", "down_proj"))
    rows = split(2 * width if keys.flag(family.gated_mlp) else width)
    return (
        *linear(part, rows, whole(hidden), up, bias=bias, experts=experts),
        *linear(part, whole(hidden), split(width), down, bias=bias, experts=experts),
    )


def read_dense_mlp(keys: Keys, family: Family, widening: int) -> tuple[DenseMlp, Tensors]:
    hidden = keys.size("hidden_size")
    if keys.raw("num_experts") == 0 and keys.has("shared_expert_intermediate_size"):
        width = keys.size("shared_expert_intermediate_size")  # a mixture with no routed part
    else:
        width = keys.size("intermediate_size", family.mlp_ratio and family.mlp_ratio * hidden)
    width *= widening
    return DenseMlp(width, keys.flag(family.gated_mlp)), _projections(
        keys, family, hidden, width, _DENSE
    )


def read_moe(keys: Keys, family: Family) -> tuple[Moe, Tensors]:
    hidden, experts = keys.size("hidden_size"), keys.size("num_experts")
    has_own_width = keys.has("moe_intermediate_size")
    width = keys.size("moe_intermediate_size" if has_own_width else "intermediate_size")
    shared = keys.count("shared_expert_intermediate_size") or keys.count("n_shared_experts") * width
    tensors = _router(keys, family, hidden, experts)
    if shared:
        tensors += _projections(keys, family, hidden, shared, _SHARED)
        tensors += linear(ROUTER, whole(1), whole(hidden)) * family.shared_expert_gate
    if latent := keys.count("moe_latent_size"):
        tensors += linear(MLP, whole(latent), whole(hidden), ("mixer.fc1_latent_proj",))
        tensors += linear(MLP, whole(hidden), whole(latent), ("mixer.fc2_latent_proj",))
    tensors += _projections(keys, family, latent or hidden, width, _ROUTED, experts)
    top_k = keys.size("num_experts_per_tok", most=experts)
    return Moe(experts, top_k, width, shared, keys.flag(family.gated_mlp)), tensors


def _router(keys: Keys, family: Family, hidden: int, experts: int) -> Tensors:
    tensors = [Tensor(ROUTER, whole(experts), whole(hidden), float32=family.float32_router)]
    if family.mlp_bias is True:
        tensors.append(Tensor(ROUTER, whole(experts)))
    if keys.flag(family.routing_bias):
        tensors.append(Tensor(ROUTER, whole(experts), float32=True))
    if keys.flag("scaled_router"):
        tensors.append(Tensor(ROUTER, whole(hidden + experts)))
    return tuple(tensors)

"""What a shard holds at the peak of TGI's warm-up, and the pool that this leaves."""

from math import ceil, prod
from typing import NamedTuple

from profiler.architecture import quantization as schemes
from profiler.architecture.model import Architecture
from profiler.architecture.tensors import Scheme, Tensor
from profiler.core.calibration import Factors
from profiler.core.figures import Outcome
from profiler.core.units import MIB, format_bytes
from profiler.engines.base.model import Headroom
from profiler.engines.tgi.defaults import Resolved, cached_heads, mlp_width

ELEMENT_BYTES = 2
_NF4 = schemes.NF4._replace(scale_bytes=1)
ONLINE_SCHEMES = {
    "eetq": schemes.INT8,
    "fp8": schemes.FP8_PER_TENSOR,
    "bitsandbytes-8bit": schemes.INT8,
    "bitsandbytes": _NF4,
    "bitsandbytes-fp4": _NF4,
}
"""The methods that quantize an ordinary checkpoint as it loads."""

_LIVE_MLP_TENSORS = 4
"""Nothing is fused: the gate and up projections, the activation, and their product."""
_LIVE_HIDDEN_STATES = 6
_FLASHINFER_WORKSPACE_BYTES = 128 * MIB
_GRAPH_FIXED_BYTES = 64 * MIB
_GRAPH_BYTES_PER_LAYER = 200_000


def weights_bytes(model: Architecture, shards: int, online: Scheme | None) -> int:
    tensors = [*model.input_tensors, *model.output_tensors]
    if model.tied_embeddings:  # the head loads the embedding a second time
        tensors.append(model.input_tensors[0])
    if tower := model.vision:
        tensors += [*tower.layer_tensors * tower.layers, *tower.other_tensors]

    def size(tensor: Tensor) -> float:
        scheme = tensor.scheme or (online if tensor.modules else None)
        if scheme is None:
            return tensor.elements(shards) * ELEMENT_BYTES
        per_group = (scheme.scale_bytes or ELEMENT_BYTES) + scheme.zero_points * scheme.bits / 8
        grouped = (scheme.group_size or 0) * (scheme.block_rows or 0)
        return tensor.elements(shards) * (scheme.bits / 8 + (grouped and per_group / grouped))

    by_layer = {id(layer): sum(map(size, layer.tensors)) for layer in model.distinct_layers}
    return round(sum(map(size, tensors)) + sum(by_layer[id(layer)] for layer in model.layers))


class Shard(NamedTuple):
    model: Architecture
    start: Resolved
    total_bytes: int
    weights_bytes: int
    non_torch_bytes: int
    """With the gaps that loading leaves in torch's memory."""

    @property
    def token_factors(self) -> Factors:
        _, kv_heads, size = cached_heads(self.model)
        local_heads = max(kv_heads // self.start.shards, 1)
        return 2, len(self.model.layers), local_heads, size, self.start.kv_element_bytes

    @property
    def block_bytes(self) -> int:
        return prod(self.token_factors) * self.start.block_size

    @property
    def requests(self) -> int:
        start = self.start
        wanted = ceil(start.prefill_tokens / (start.input_tokens or start.prefill_tokens))
        return min(wanted, start.batch_size or wanted)

    @property
    def prompt_tokens(self) -> int:
        start = self.start
        return min(start.prefill_tokens, self.requests * (start.input_tokens or 2**62))

    @property
    def warmup_blocks(self) -> int:
        """Each request of the warm-up reserves the whole context, if that is set."""
        total, block = self.start.total_tokens, self.start.block_size
        return (
            self.requests * ceil((total - 1) / block) if total else ceil(self.prompt_tokens / block)
        )

    @property
    def peak_terms(self) -> dict[str, Factors]:
        """They add up, since the forward pass leaves no cached block that could take the logits."""
        model, start, tokens = self.model, self.start, self.prompt_tokens
        width = _LIVE_MLP_TENSORS * mlp_width(model) // start.shards
        width += _LIVE_HIDDEN_STATES * model.hidden_size
        rows = tokens if start.logit_copies else self.requests
        terms: dict[str, Factors] = {
            "forward pass": (tokens, width, ELEMENT_BYTES),
            "logits": (start.logit_copies or 1, rows, model.vocab_size, ELEMENT_BYTES),
        }
        if start.shards > 1:
            terms["logits before gathering"] = rows, model.vocab_size // start.shards, ELEMENT_BYTES
        if start.attention == "flashinfer":
            terms["FlashInfer's workspace"] = (_FLASHINFER_WORKSPACE_BYTES,)
        return terms

    @property
    def activation_bytes(self) -> int:
        return sum(map(prod, self.peak_terms.values()))

    @property
    def graph_bytes(self) -> int:
        sizes, model = self.start.graph_sizes, self.model
        nodes = len(sizes) * len(model.layers) * _GRAPH_BYTES_PER_LAYER
        logits = sum(sizes) * model.vocab_size * ELEMENT_BYTES
        return _GRAPH_FIXED_BYTES + nodes + logits if sizes else 0

    @property
    def used_bytes(self) -> int:
        """At the peak, but for any cache."""
        return self.weights_bytes + self.non_torch_bytes + self.activation_bytes

    @property
    def budget_bytes(self) -> int:
        """The wiggle room scales the free memory in 2.x, and the total from 3.0."""
        share = self.start.wiggle_room if self.start.is_at_least("3.0") else 1
        return round(share * self.start.fraction * self.total_bytes)

    @property
    def free_bytes(self) -> int:
        return max(self.budget_bytes - self.used_bytes - self.warmup_blocks * self.block_bytes, 0)

    @property
    def blocks(self) -> int:
        share = 1 if self.start.is_at_least("3.0") else self.start.wiggle_room
        return int(share * self.free_bytes // self.block_bytes) + self.warmup_blocks

    @property
    def tokens(self) -> int:
        return self.blocks * self.start.block_size

    @property
    def context(self) -> int:
        chosen = min(self.tokens, self.model.max_model_len)
        return self.start.total_tokens or (chosen if self.start.is_chunked else self.prompt_tokens)

    @property
    def room(self) -> Headroom:
        """The fraction is also a cap on what torch may allocate."""
        start, pool = self.start, self.blocks * self.block_bytes
        usable = min(
            self.total_bytes - self.non_torch_bytes, round(start.fraction * self.total_bytes)
        )
        return Headroom(
            loaded=usable - self.weights_bytes,
            activation=self.activation_bytes + self.warmup_blocks * self.block_bytes,
            spare=usable - self.weights_bytes - self.activation_bytes - pool - self.graph_bytes,
            pool=pool,
            request=ceil((start.total_tokens or 0) / start.block_size) * self.block_bytes,
        )

    def outcome(self) -> tuple[Outcome, str | None]:
        room = self.room
        if room.loaded < 0:
            return Outcome.OOM_LOAD, (
                f"The weights take {format_bytes(self.weights_bytes)}, which is "
                f"{format_bytes(-room.loaded)} too much. Raise --num-shard, or use --quantize."
            )
        if room.loaded < room.activation:
            return Outcome.OOM_PROFILE, (
                f"The warm-up is {format_bytes(room.activation - room.loaded)} short. Lower "
                "--max-batch-prefill-tokens or --max-total-tokens, or raise --num-shard."
            )
        if room.pool < room.request:
            return Outcome.KV_CACHE_TOO_SMALL, (
                f"The pool is too small for one request of {self.context:,} tokens. "
                "Lower --max-total-tokens."
            )
        return Outcome.OK, None

    def with_context(self, length: int) -> "Shard":
        start = self.start
        prefill = (
            start.prefill_tokens if start.is_chunked else max(start.prefill_tokens, length - 1)
        )
        return self._replace(
            start=start._replace(
                total_tokens=length, input_tokens=length - 1, prefill_tokens=prefill
            )
        )

    def with_guessed_prefill(self) -> "Shard":
        """The launcher keeps its default within what it thinks fits. This is our reading."""
        start = self.start
        if not start.prefill_is_guessed:
            return self
        per_token = prod(self.token_factors) + prod(self.peak_terms["forward pass"][1:])
        fitting = (self.budget_bytes - self.weights_bytes) // per_token
        prefill = min(start.prefill_tokens, fitting) if fitting > 0 else start.prefill_tokens
        return self._replace(start=start._replace(prefill_tokens=prefill))

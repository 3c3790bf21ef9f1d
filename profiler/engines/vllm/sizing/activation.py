"""The formulas for a rank's peak activation, and for what its profile run allocates for good."""

from typing import NamedTuple

from profiler.architecture.model import (
    Architecture,
    Attention,
    DenseMlp,
    LatentAttention,
    Layer,
    Moe,
    VisionTower,
)
from profiler.core.calibration import Factors, Linear
from profiler.core.units import GIB
from profiler.engines.vllm.releases import BudgetRule
from profiler.engines.vllm.sizing.defaults import Resolved

ONCE: Factors = ()
EXPERT_WORKSPACE = "expert workspace"
VISION_ENCODER = "vision encoder"
FORWARD_PASS = "forward pass"

_FULL_SORT_BELOW = 128
"""With fewer rows than this, torch sorts by a method that needs more memory."""
_TRITON_SAMPLER_ROWS = 128
"""It keeps a float32 row for each multiprocessor, of which data-centre GPUs have about so many."""
_PROMPT_LOGITS_ROWS = 1024
_LIVE_HIDDEN_STATES = 4
_PATCH_ELEMENTS = 3 * 14 * 14
"""Nearly every tower cuts an image into colour patches of this size."""
_REJECTION_BYTES_PER_LOGIT = 16
_REJECTION_CHUNK_BYTES = GIB
_GEMMA4_BYTES_PER_PATCH = 4 * 10240 * 8
"""vLLM encodes as many of Gemma 4's images at once as a tenth of the GPU holds at this size."""
_LIBRARY_WORKSPACE = {"library_workspace_bytes": ONCE}


class Stage(NamedTuple):
    model: Architecture
    resolved: Resolved
    layers: range
    is_cold: bool
    shared_workspace_bytes: int = 0
    """What the attention backend has already taken of the workspace that the experts use."""

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.layers)

    @property
    def own_layers(self) -> tuple[Layer, ...]:
        return self.model.layers[self.layers.start : self.layers.stop]

    @property
    def distinct_layers(self) -> list[Layer]:
        if len(self.layers) == len(self.model.layers):
            return list(self.model.distinct_layers)
        return list({id(layer): layer for layer in self.own_layers}.values())

    @property
    def tower(self) -> VisionTower | None:
        """None too if the arguments allow no input that it encodes."""
        tower = self.model.vision
        return tower if tower and self.resolved.features.takes_any(tower.modalities) else None


def forward_width(stage: Stage) -> int:
    """Elements per token that are alive at once in the widest layer."""
    inner = max(_inner_width(layer, stage) for layer in stage.distinct_layers)
    return inner + _LIVE_HIDDEN_STATES * stage.model.hidden_size


def _inner_width(layer: Layer, stage: Stage) -> int:
    tp, mlp, mixer = stage.resolved.tensor_parallel_size, layer.mlp, layer.mixer
    inner = 0
    if isinstance(mlp, DenseMlp):
        # Compilation applies a plain activation function in place.
        copies = 3 if mlp.gated else 1 if stage.resolved.is_compiled else 2
        inner = copies * mlp.width // tp
    elif isinstance(mlp, Moe):
        inner = 3 * mlp.shared_width // tp
        if not stage.resolved.traits.keeps_expert_workspace:
            inner = max(inner, _expert_width(mlp, stage))
    if isinstance(mixer, Attention):
        inner = max(inner, 2 * (mixer.heads + mixer.kv_heads) * mixer.head_size // tp)
    return inner


def _expert_width(experts: Moe, stage: Stage) -> int:
    """For each token of one engine. Every rank is sent the tokens of all the engines."""
    resolved, quantization = stage.resolved, stage.model.quantization
    if quantization and "mxfp4" in quantization.method and resolved.is_hopper_or_later:
        return 0  # these kernels bring their own, smaller buffers
    engines, hidden = resolved.features.data_parallel_size, stage.model.hidden_size
    width = experts.width
    if not resolved.features.enable_expert_parallel:
        width //= resolved.tensor_parallel_size * engines
    return engines * experts.top_k * (max(width, hidden) + max((1 + experts.gated) * width, hidden))


def kept_in_profile_run(stage: Stage) -> dict[str, Factors]:
    resolved = stage.resolved
    tokens, element = resolved.max_num_batched_tokens, resolved.element_bytes
    kept: dict[str, Factors] = {}
    if resolved.traits.keeps_expert_workspace:
        experts = (each.mlp for each in stage.distinct_layers if isinstance(each.mlp, Moe))
        width = max((_expert_width(each, stage) for each in experts), default=0)
        width -= stage.shared_workspace_bytes // (tokens * element)
        if width > 0:
            kept[EXPERT_WORKSPACE] = tokens, width, element
    if not stage.is_first:
        kept |= {"inputs from the stage before": (2, tokens, stage.model.hidden_size, element)}
    return kept


def peaks(stage: Stage, width: int, kept: dict[str, Factors]) -> tuple[Linear, ...]:
    resolved, model = stage.resolved, stage.model
    tokens, element = resolved.max_num_batched_tokens, resolved.element_bytes
    images, encoder = _vision(stage)
    # The encoder and the compiler run before `kept` is allocated, and the rest after it.
    held = kept | images
    before: dict[str, Factors] = {}
    if resolved.budget_rule is BudgetRule.CONSUMED:  # it counts from what remains at the end
        held = images
        before = {f"less the {name}": (-first, *rest) for name, (first, *rest) in kept.items()}
    forward = _LIBRARY_WORKSPACE | {"forward_factor": (tokens, width, element)}
    found = []
    if stage.is_cold and resolved.is_compiled:
        if not resolved.traits.compile_copies_embedding:
            forward["autotune_bytes"] = ONCE
        elif stage.is_first and not stage.tower:  # with images, the embedding is not compiled
            rows = model.vocab_size // resolved.tensor_parallel_size + 2 * tokens
            copy = {"compile_embedding_factor": (rows, model.hidden_size, element)}
            found.append(Linear("cold compile", before, copy))
    found.append(Linear(FORWARD_PASS, held, forward))
    if expanded := _latent_context(stage):
        hidden = {"hidden states": (tokens, _LIVE_HIDDEN_STATES * model.hidden_size, element)}
        found.append(Linear("latent attention", held | hidden | expanded, _LIBRARY_WORKSPACE))
    if encoder:
        found.append(Linear(VISION_ENCODER, images | encoder | before, _LIBRARY_WORKSPACE))
    if stage.is_last:
        held = held | {"hidden states": (tokens, model.hidden_size, element)}
        found.append(_sampler(stage, held))
        if resolved.is_extensible:
            found += _warm_up_peaks(stage, held)
    return tuple(found)


def _latent_context(stage: Stage) -> dict[str, Factors]:
    """The profile run sets aside room to expand a chunk of cached tokens into full heads."""
    resolved = stage.resolved
    mixers = (layer.mixer for layer in stage.distinct_layers)
    mixer = next((each for each in mixers if isinstance(each, LatentAttention)), None)
    if mixer is None or not resolved.traits.latent_context_tokens:
        return {}
    batch = resolved.max_num_seqs * resolved.block_size
    wanted = max(8 * resolved.max_model_len, 4 * batch)
    tokens = max(min(wanted, resolved.traits.latent_context_tokens), batch)
    heads = mixer.heads // resolved.tensor_parallel_size
    width = mixer.nope_head_size + mixer.value_head_size
    return {"expanded context": (tokens, heads, width, resolved.element_bytes)}


def _sampler(stage: Stage, held: dict[str, Factors]) -> Linear:
    resolved, vocabulary = stage.resolved, stage.model.vocab_size
    rows, kind = min(resolved.max_num_seqs, resolved.max_num_batched_tokens), resolved.sampler
    exact = held | {"logits": (rows, vocabulary, resolved.element_bytes)}
    fitted = dict(_LIBRARY_WORKSPACE)
    if kind == "sort" and rows < _FULL_SORT_BELOW:
        kind = "small_sort"
    if kind == "triton":
        exact |= {"top-p buffer": (min(rows, _TRITON_SAMPLER_ROWS), vocabulary, 4)}
    if kind != "logits_only":
        fitted[f"{kind}_bytes_per_logit"] = (rows, vocabulary)
    elif (tp := resolved.tensor_parallel_size) > 1:
        exact |= {"gathered logits": (rows, vocabulary + vocabulary // tp, resolved.element_bytes)}
    if resolved.drafter and not resolved.uses_runner_v2:
        exact |= {"rejection sampler": (rows, vocabulary, _REJECTION_BYTES_PER_LOGIT)}
    return Linear("sampler", exact, fitted)


def _warm_up_peaks(stage: Stage, held: dict[str, Factors]) -> list[Linear]:
    """An extensible pool is sized after real steps, which compute more logits."""
    resolved, vocabulary = stage.resolved, stage.model.vocab_size
    tokens, element = resolved.max_num_batched_tokens, resolved.element_bytes
    logits = {"logits": (min(tokens, _PROMPT_LOGITS_ROWS), vocabulary, element)}
    found = [Linear("prompt logprobs", held | logits, _LIBRARY_WORKSPACE)]
    rows = min(resolved.max_num_seqs * (1 + resolved.speculative_tokens), tokens)
    mixers = (layer.mixer for layer in stage.distinct_layers)
    is_sparse = any(isinstance(each, LatentAttention) and each.indexer_head_size for each in mixers)
    if is_sparse and resolved.generation == 9:  # it scores every position for each decoded token
        scores = {"scores": (rows, resolved.max_model_len, 4)}
        found.append(Linear("sparse attention's indexer", held | scores, _LIBRARY_WORKSPACE))
    if resolved.drafter:
        verified = {
            "logits": (rows, vocabulary, element),
            "float32 chunk": (min(rows, _REJECTION_CHUNK_BYTES // (4 * vocabulary)), vocabulary, 4),
        }
        found.append(Linear("rejection sampler", held | verified, _LIBRARY_WORKSPACE))
    return found


def _vision(stage: Stage) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """What the encoder's test run leaves in memory, and what it needs while it runs."""
    tower, resolved, features = stage.tower, stage.resolved, stage.resolved.features
    if tower is None or not (stage.is_first and tower.tokens_per_item and tower.patches_per_item):
        return {}, {}
    if features.skip_mm_profiling:
        return {}, {}
    element = resolved.element_bytes
    item_tokens = _item_tokens(tower, tower.tokens_per_item, stage)
    item_patches = tower.patches_per_item * item_tokens // tower.tokens_per_item
    most = resolved.max_num_seqs * max(features.media_limit(m).count for m in tower.modalities)
    items = at_once = max(1, min(resolved.max_num_batched_tokens // item_tokens, most))
    if stage.model.model_type == "gemma4" and resolved.gpu:
        fitting = resolved.gpu.total_bytes // 10 // (item_patches * _GEMMA4_BYTES_PER_PATCH)
        at_once = max(1, min(items, fitting))
    ranks = 1 if features.mm_encoder_tp_mode == "data" else resolved.tensor_parallel_size
    width = 2 * tower.mlp_width // ranks + _LIVE_HIDDEN_STATES * tower.hidden_size
    embedding = stage.model.hidden_size * (1 + tower.deepstack_levels)
    return (
        {"pixels": (items * item_patches, _PATCH_ELEMENTS, element)}
        | {"image tokens": (items * item_tokens, embedding, element)},
        {"encoder layer": (at_once * item_patches, width, element)},
    )


def _item_tokens(tower: VisionTower, largest: int, stage: Stage) -> int:
    """`limit_mm_per_prompt` may give the profile run's image a size, where sizes vary."""
    image, video = map(stage.resolved.features.media_limit, ("image", "video"))
    is_sized = image.width and image.height and not ("video" in tower.modalities and video.count)
    vision = stage.model.config.get("vision_config") or {}
    if not (is_sized and stage.model.model_type.startswith("qwen")):
        return largest
    side: int = vision.get("patch_size", 14) * vision.get("spatial_merge_size", 2)
    return max(1, min(largest, (image.width or 0) * (image.height or 0) // side**2))

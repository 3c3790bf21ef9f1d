"""Reads a checkpoint's `quantization_config`, and marks the matrices that it covers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from profiler.architecture.keys import Keys
from profiler.architecture.model import Layer, Quantization
from profiler.architecture.module_names import ModuleMatcher, decoder_layer_paths
from profiler.architecture.tensors import Scheme
from profiler.core.errors import NotModelledError

FP8_PER_TENSOR = Scheme("fp8", 8, block_rows=None, scale_bytes=4, weight_only=False)
FP8_PER_CHANNEL = FP8_PER_TENSOR._replace(block_rows=1)
FP8_PER_BLOCK = FP8_PER_TENSOR._replace(block_rows=128, group_size=128)
MXFP8 = FP8_PER_CHANNEL._replace(group_size=32, scale_bytes=1)
INT8 = Scheme("int", 8, scale_bytes=4, weight_only=False)
MXFP4 = Scheme("mxfp4", 4, 32, scale_bytes=1)
NVFP4 = Scheme("nvfp4", 4, 16, scale_bytes=1)
NF4 = Scheme("nf4", 4, 64, scale_bytes=4)

_HEAD_PATHS = ("", "language_model")
_IGNORE_KEYS = (
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_MODELOPT = {
    "FP8": ("modelopt", FP8_PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ("modelopt", FP8_PER_CHANNEL),
    "FP8_PB_WO": ("modelopt", FP8_PER_BLOCK),
    "INT8_PB_WO": ("modelopt_int8", Scheme("int", 8, 128)),
    "MXFP8": ("modelopt_mxfp8", MXFP8),
    "NVFP4": ("modelopt_fp4", NVFP4),
    "W4A16_NVFP4": ("modelopt_fp4", NVFP4),
}
_MODELOPT_KV = {"FP8": "fp8_e4m3", "8": "fp8_e4m3", "NVFP4": "nvfp4", "4": "nvfp4"}
"""A config gives the cache's format by its name, or by its bits."""


class _Rule(NamedTuple):
    scheme: Scheme | None
    targets: ModuleMatcher | None = None
    """None for every linear layer."""


class _Recipe(NamedTuple):
    method: str
    rules: tuple[_Rule, ...]
    """A module takes the scheme of the first rule that selects it."""
    kv_cache_dtype: str | None = None
    covers_head: bool = False
    """A rule for every linear layer applies to the output head too."""


def quantize(
    keys: Keys, layers: tuple[Layer, ...], paths: Sequence[str] | None = None
) -> tuple[Quantization, tuple[Layer, ...]]:
    """`paths` name the layers, such as "mtp.layers.0", if they are not those of the decoder."""
    recipe = _read_recipe(keys)
    bits = min((rule.scheme.bits for rule in recipe.rules if rule.scheme), default=16)
    head = _scheme_of(recipe.rules, _HEAD_PATHS, ("lm_head",), recipe.covers_head)
    summary = Quantization(recipe.method, bits, recipe.kv_cache_dtype, head)
    return summary, _apply_rules(recipe.rules, layers, paths)


def _read_recipe(keys: Keys) -> _Recipe:
    method = keys.text("quant_method").lower()
    if keys.has("quantization"):  # ModelOpt's own layout
        keys = keys.section("quantization")
    if keys.has("quant_algo"):
        method = "modelopt"
    if method not in _READERS:
        raise _not_modelled(f"the method {method[:40]!r}")
    recipe = _READERS[method](keys)
    lists = [key for key in _IGNORE_KEYS if keys.has(key)]
    ignored = (_Rule(None, ModuleMatcher(keys.texts(key), keys.path + key)) for key in lists)
    return recipe._replace(rules=(*ignored, *recipe.rules))


def _scheme_of(
    rules: tuple[_Rule, ...], paths: tuple[str, ...], modules: tuple[str, ...], is_linear: bool
) -> Scheme | None:
    for scheme, targets in rules if modules else ():
        if targets.selects(paths, modules) if targets else is_linear:
            return scheme
    return None


def _apply_rules(
    rules: tuple[_Rule, ...], layers: tuple[Layer, ...], paths: Sequence[str] | None
) -> tuple[Layer, ...]:
    varies = paths or any(rule.targets and rule.targets.varies_by_layer for rule in rules)
    schemes: dict[int, tuple[Scheme | None, ...]] = {}
    marked: dict[tuple[int, tuple[Scheme | None, ...]], Layer] = {}
    result = []
    for index, layer in enumerate(layers):
        if varies or id(layer) not in schemes:
            names = (paths[index],) if paths else decoder_layer_paths(index)
            each = (_scheme_of(rules, names, t.modules, is_linear=True) for t in layer.tensors)
            schemes[id(layer)] = tuple(each)
        key = id(layer), schemes[id(layer)]
        if key not in marked:
            pairs = zip(layer.tensors, key[1], strict=True)
            marked[key] = replace(layer, tensors=tuple(t._replace(scheme=s) for t, s in pairs))
        result.append(marked[key])
    return tuple(result)


def _not_modelled(what: str) -> NotModelledError:
    return NotModelledError(
        f"The model's 'quantization_config' asks for {what}, whose memory is not modelled. "
        "Measure it with `kvscope run`, or estimate the unquantized model."
    )


def _group_size(keys: Keys, default: int | None = None) -> int | None:
    return None if keys.raw("group_size") == -1 else keys.count("group_size") or default


def _block_scheme(keys: Keys, key: str) -> Scheme:
    shape = keys.numbers(key)
    if len(shape) != 2 or min(shape) < 1:
        raise keys.invalid(key, "two positive numbers")
    return FP8_PER_BLOCK._replace(block_rows=shape[0], group_size=shape[1])


def _fp8(keys: Keys) -> _Recipe:
    has_blocks = keys.has("weight_block_size")
    scheme = _block_scheme(keys, "weight_block_size") if has_blocks else FP8_PER_TENSOR
    has_mxfp4_experts = (keys.text("store_dtype") or keys.text("expert_dtype")) == "mxfp4"
    return _Recipe("fp8", (*_for_experts(MXFP4) * has_mxfp4_experts, _Rule(scheme)))


def _mxfp8(keys: Keys) -> _Recipe:
    has_nvfp4_experts = keys.text("moe_quant_algo").upper() == "NVFP4"
    return _Recipe("mxfp8", (*_for_experts(NVFP4) * has_nvfp4_experts, _Rule(MXFP8)))


def _for_experts(scheme: Scheme) -> tuple[_Rule, ...]:
    return (_Rule(scheme, ModuleMatcher(["experts"], "")),)


def _awq(keys: Keys) -> _Recipe:
    bits = keys.size("bits", keys.count("w_bit") or 4, 8)
    group_size = _group_size(keys, keys.count("q_group_size") or 128)
    return _Recipe("awq", (_Rule(Scheme("int", bits, group_size, zero_points=True)),))


def _gptq(keys: Keys) -> _Recipe:
    scheme = Scheme("int", keys.size("bits", most=8), _group_size(keys), zero_points=True)
    skipped = [f"re:{name[2:]}" for name in keys.section("dynamic").values if name[:2] == "-:"]
    rules = (
        _Rule(None, ModuleMatcher(skipped, f"{keys.path}dynamic")),
        _Rule(scheme._replace(reordered=keys.flag("desc_act"))),
    )
    return _Recipe("gptq", rules, covers_head=keys.flag("lm_head"))


def _bitsandbytes(keys: Keys) -> _Recipe:
    # Double quantization stores the scales in a byte each.
    four_bit = NF4._replace(scale_bytes=1) if keys.flag("bnb_4bit_use_double_quant") else NF4
    return _Recipe("bitsandbytes", (_Rule(INT8 if keys.flag("load_in_8bit") else four_bit),))


def _compressed_scheme(group: Keys) -> Scheme:
    weights = group.section("weights").with_defaults({"symmetric": True})
    bits, strategy = weights.size("num_bits", most=8), weights.text("strategy")
    weight_only = not group.has("input_activations")
    if weights.text("type") != "float":
        return Scheme(
            "int",
            bits,
            _group_size(weights),
            scale_bytes=None if weight_only else 4,
            zero_points=not weights.flag("symmetric"),
            reordered=weights.raw("actorder") in (True, "group"),
            weight_only=weight_only or bits < 8,
        )
    if bits == 4:
        return MXFP4 if _group_size(weights) == 32 else NVFP4
    if strategy == "block":
        return _block_scheme(weights, "block_structure")._replace(weight_only=weight_only)
    scheme = {"tensor": FP8_PER_TENSOR, "group": MXFP8}.get(strategy, FP8_PER_CHANNEL)
    return scheme._replace(weight_only=weight_only)


def _compressed_tensors(keys: Keys) -> _Recipe:
    if keys.section("sparsity_config").text("format") not in ("", "dense"):
        raise _not_modelled("sparse weights")
    groups, named, general = keys.section("config_groups"), [], []
    for group in map(groups.section, groups.values):
        scheme = _compressed_scheme(group) if group.has("weights") else None
        if "Linear" in (targets := group.texts("targets")):
            general.append(_Rule(scheme))
        else:
            named.append(_Rule(scheme, ModuleMatcher(targets, f"{group.path}targets")))
    kv_cache_dtype = "fp8" if keys.has("kv_cache_scheme") else None
    return _Recipe("compressed-tensors", (*named, *general), kv_cache_dtype)


def _modelopt(keys: Keys) -> _Recipe:
    algorithm = keys.text("quant_algo").upper()
    kv = keys.raw("kv_cache_scheme") or keys.raw("kv_cache_quant_algo")
    kv_cache_dtype = _MODELOPT_KV.get(
        str(kv.get("num_bits") if isinstance(kv, dict) else kv).upper()
    )
    if algorithm in _MODELOPT:
        method, scheme = _MODELOPT[algorithm]
        return _Recipe(method, (_Rule(scheme),), kv_cache_dtype)
    layers = keys.section("quantized_layers")
    by_algorithm: dict[str, list[str]] = {}
    for name in layers.values:
        by_algorithm.setdefault(layers.section(name).text("quant_algo").upper(), []).append(name)
    if not by_algorithm or set(by_algorithm) - set(_MODELOPT):
        raise _not_modelled(f"ModelOpt's {algorithm[:40]!r}")
    rules = (_Rule(_MODELOPT[a][1], ModuleMatcher(n, layers.path)) for a, n in by_algorithm.items())
    return _Recipe("modelopt_mixed", tuple(rules), kv_cache_dtype)


_READERS: dict[str, Callable[[Keys], _Recipe]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: _Recipe("fbgemm_fp8", (_Rule(FP8_PER_CHANNEL),)),
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": lambda keys: _gptq(keys)._replace(method="auto-round"),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda _: _Recipe("mxfp4", _for_experts(MXFP4)),
    "mxfp8": _mxfp8,
}

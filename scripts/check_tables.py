"""Compare kvscope's tables with a simulated start, for one model of every built-in family.

It exits 1 if the weights, or the KV bytes of one request, differ by more than 1%. A family with no
built-in model gets the default config of Transformers, which vLLM does not always accept.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from profiler.api.arguments import to_stderr
from profiler.architecture import Config, load_config, read_architecture
from profiler.architecture.config import shipped_models
from profiler.architecture.families import FAMILIES
from profiler.capture.install import EngineChoice, ensure_installed
from profiler.core.errors import KvscopeError
from profiler.core.figures import Figures
from profiler.engines.registry import simulator_of
from profiler.estimate import load_calibration, predict, read_request
from profiler.runner.simulate import Simulations

TOLERANCE = 0.01
ROOM_FOR_ANY_MODEL = {
    "gpu": "h100",
    "gpu_total_bytes": "4096GiB",
    "settings": {
        "max_num_seqs": 16,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": "64GiB",
    },
}
UNSET_BY_DEFAULT: dict[str, Config] = {
    "ministral": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "lfm2": {"block_dim": 2560, "conv_dim": 2560, "layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
}
"""Keys that vLLM needs and published configs state, but that Transformers' defaults lack."""
PRINT_DEFAULT_CONFIGS = """
import json, sys
from transformers import AutoConfig
from transformers.models.auto import modeling_auto as auto
classes = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
configs = {}
for family in sys.argv[1:]:
    if name := next((n for n in (family, family.removesuffix("_text")) if n in classes), None):
        config = AutoConfig.for_model(name).to_diff_dict()
        configs[family] = config | {"architectures": [classes[name]]}
print(json.dumps(configs))
"""


def configs_by_family(families: list[str], python: Path) -> dict[str, Config]:
    printed = subprocess.check_output([python, "-c", PRINT_DEFAULT_CONFIGS, *families])
    configs: dict[str, Config] = json.loads(printed)
    for family, config in configs.items():
        config.get("text_config", config).update(UNSET_BY_DEFAULT.get(family, {}))
    shipped = [(c, read_architecture(c)) for c in map(load_config, shipped_models())]
    # The last one wins: the family's smallest model, and an unquantized one if there is any.
    shipped.sort(key=lambda pair: (pair[1].quantization is None, -pair[1].parameter_count))
    return configs | {model.text_model_type: config for config, model in shipped}


def compared(figures: Figures) -> dict[str, float]:
    if not (figures.weights_bytes and figures.kv_cache_bytes and figures.max_concurrency):
        raise KvscopeError("no KV pool")
    return {
        "weights": figures.weights_bytes,
        "request": figures.kv_cache_bytes / figures.max_concurrency,
    }


def errors_of(config: Path, version: str | None, simulations: Simulations) -> dict[str, float]:
    request = read_request({"model": str(config), "engine_version": version} | ROOM_FOR_ANY_MODEL)
    simulated = simulations.predict(request, load_calibration(None))
    if simulated.reason and not simulated.ranks:
        raise KvscopeError(simulated.reason)
    theirs, ours = compared(simulated.predicted), compared(predict(request).predicted)
    return {name: ours[name] / theirs[name] - 1 for name in theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="all of them by default")
    parser.add_argument("--engine-version")
    options = parser.parse_args()
    families = options.families or list(FAMILIES)
    os.environ["HF_HUB_OFFLINE"] = "1"
    program = simulator_of("vllm").locate(options.engine_version)
    ensure_installed(EngineChoice(**vars(program)), to_stderr)
    configs = configs_by_family(families, Path(program.command[0]).with_name("python"))
    differing, unchecked = [], []
    with tempfile.TemporaryDirectory() as folder, Simulations(to_stderr) as simulations:
        for family in families:
            try:
                if family not in configs:
                    raise KvscopeError("no built-in model, and no default config in Transformers")
                path = Path(folder, f"{family}.json")
                path.write_text(json.dumps(configs[family]))
                errors = errors_of(path, options.engine_version, simulations)
            except KvscopeError as error:
                unchecked.append(family)
                print(f"{family}: not checked: {str(error).splitlines()[0][-160:]}", flush=True)
                continue
            differing += [family] * any(abs(error) > TOLERANCE for error in errors.values())
            shown = ", ".join(f"{name} {error:+.2%}" for name, error in errors.items())
            print(f"{family}: {shown}", flush=True)
    agreeing = len(families) - len(differing) - len(unchecked)
    print(f"{agreeing} agree, {len(unchecked)} not checked, differing: {', '.join(differing) or 0}")
    sys.exit(bool(differing) or not agreeing)


if __name__ == "__main__":
    main()

"""Refreshes vllm_counts.jsonl from vLLM's own modules, which it builds on the meta device.

Run it with the Python of a vLLM environment; it replaces that release's counts. To check a new
family, add a line with its `config` and empty `counts` first. A line with a `model` instead takes
that model's published config from ../shared/configs. Nothing is loaded, so a model takes a second.
"""

import contextlib
import importlib.abc
import importlib.machinery
import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers.image_processing_backends
import transformers.processing_utils
import transformers.video_utils  # noqa: F401 (these must see that torchvision is absent)
import vllm
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

COUNTS = Path(__file__).with_name("vllm_counts.jsonl")
CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
LAYOUTS = [(2, 1, 0), (1, 3, 1)]  # TP, PP and the stage


class MockTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Vision models import it for their preprocessors, and the CPU build comes without it."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "torchvision":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock()

        module.__getattr__ = attribute


def prepare(folder):
    sys.meta_path.append(MockTorchvision())
    registry._run_in_subprocess = lambda inspect: inspect()
    real_tolist = torch.Tensor.tolist  # ALiBi reads its slopes while the model is built
    torch.Tensor.tolist = lambda t: [0.0] * len(t) if t.is_meta else real_tolist(t)
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)


def pose_as_rank(config, tp, pp, stage):
    config.device_config.device = torch.device("meta")
    config.parallel_config.tensor_parallel_size = parallel_state._TP.world_size = tp
    config.parallel_config.pipeline_parallel_size = parallel_state._PP.world_size = pp
    parallel_state._PP.ranks = list(range(pp))
    parallel_state._PP.rank = parallel_state._PP.rank_in_group = stage


def count(config, folder, layout):
    model_folder = tempfile.mkdtemp(dir=folder)
    Path(model_folder, "config.json").write_text(json.dumps(config))
    model = ModelConfig(
        model_folder, skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True
    )
    whole = VllmConfig(model_config=model, cache_config=CacheConfig(block_size=128))
    pose_as_rank(whole, *layout)
    rotary_embedding._ROPE_DICT.clear()
    with (
        set_current_vllm_config(whole),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("meta"),
    ):
        modules = initialize_model(vllm_config=whole)
    tables = [t for name, t in modules.named_buffers() if "cos_sin" in name and "vis" not in name]
    parameter_bytes = sum(parameter.nbytes for parameter in modules.parameters())
    return [parameter_bytes, sum(table.nbytes for table in tables), model.max_model_len]


def published_config(model):
    config = json.loads((CONFIGS / f"{model.replace('/', '--')}.json").read_text())
    return {k: v for k, v in config.items() if k not in ("auto_map", "quantization_config")}


def main():
    version = vllm.__version__.partition("+")[0]
    cases = [json.loads(line) for line in COUNTS.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder)
        for case in cases:
            config = case.get("config") or published_config(case["model"])
            case["counts"] = [row for row in case["counts"] if row[0] != version]
            for layout in LAYOUTS:
                with contextlib.suppress(Exception):  # a layout that vLLM refuses has no count
                    case["counts"].append([version, *layout, *count(config, folder, layout)])
            case["counts"].sort()
    COUNTS.write_text("".join(json.dumps(case) + "\n" for case in cases))


if __name__ == "__main__":
    main()

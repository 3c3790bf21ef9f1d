"""A fourth engine with only the parts that are required, and a planner.

Its server is a stand-in that loads nothing, so its figures are made up.
"""

import sys
from math import ceil
from pathlib import Path

from profiler.core.errors import InputError
from profiler.core.figures import Figures, Outcome, Phase, RankFigures
from profiler.core.prediction import Prediction
from profiler.engines.base import Engine
from profiler.engines.base.install import Installer, Program
from profiler.engines.base.launch import Launch, Launcher
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep
from profiler.engines.base.log_parser import RuleBasedReader
from profiler.engines.base.model import BlockUse, Estimate, Headroom, MemoryModel
from profiler.engines.base.planning import Planner, Target

VERSION = "1.0.0"
BLOCK_TOKENS = 32
BLOCK_BYTES = 2**22
CPU_BLOCKS = 100


class ToyInstaller(Installer):
    def locate(self, spec, backend):
        return Program((sys.executable, "-S", str(Path(__file__).with_name("server.py"))), VERSION)


class ToyLauncher(Launcher):
    def launch(self, spec, version, machine):
        return Launch(spec.settings, ("--context", str(spec.settings.max_model_len)), spec.env)


LOG_FORMAT = LogFormat(
    engine="toy",
    rules=(
        LineRule("toy server ", r"(?P<version>[\d.]+)", Phase.LOAD, step=StartupStep.BANNER),
        LineRule("toy model: ", r"(?P<model>\S+)"),
        LineRule("toy context: ", "<<max_model_len>>"),
        LineRule("toy pool: ", "<<kv_cache_tokens>> tokens", step=StartupStep.POOL),
        LineRule("toy is ready", "", Phase.IDLE, step=StartupStep.END),
    ),
    failures={"toy cannot hold a request": Outcome.KV_CACHE_TOO_SMALL},
)


class ToyModel(MemoryModel):
    """The pool takes all that 16-bit weights leave of a GPU."""

    def predict(self, request, model, gpu, calibration):
        if request.settings.device_count > 1:
            return Estimate(
                Prediction(
                    outcome=Outcome.INVALID_SETTINGS, reason="Use one GPU.", predicted=Figures()
                )
            )
        if request.extra_args:
            raise InputError(f"{request.extra_args[0]} is not modelled.")
        weights, length = 2 * model.parameter_count, request.settings.max_model_len or 1024
        blocks = max(gpu.total_bytes - weights, 0) // BLOCK_BYTES if gpu else CPU_BLOCKS
        use = BlockUse(lambda tokens: ceil(tokens / BLOCK_TOKENS), lambda n: n * BLOCK_TOKENS)
        needed = use.blocks_per_request(length)
        figures = Figures(
            weights_bytes=weights, kv_cache_blocks=blocks, kv_cache_tokens=blocks * BLOCK_TOKENS
        )
        prediction = Prediction(
            outcome=Outcome.OK if needed <= blocks else Outcome.KV_CACHE_TOO_SMALL,
            predicted=figures,
            interval={name: (value, value) for name, value in figures.known().items()},
            engine_version=VERSION,
            gpu=gpu.name if gpu else "cpu",
            gpu_total_bytes=gpu and gpu.total_bytes,
            settings={"max_model_len": length},
            ranks=(RankFigures(rank=0, kv_block_bytes=BLOCK_BYTES, **vars(figures)),),
        )
        pool = blocks * BLOCK_BYTES
        return Estimate(prediction, None, Headroom(pool, 0, 0, pool, needed * BLOCK_BYTES), use)


def toy_command(demand, offer, prediction):
    return f"toy {demand.request.model} --context {demand.context}\n"


class ToyPlanner(Planner):
    default_version = VERSION
    targets = {"toy": Target(toy_command)}  # noqa: RUF012


class Toy(Engine):
    name = "toy"
    title = "Toy"
    installer = ToyInstaller()
    launcher = ToyLauncher()
    reader = RuleBasedReader(LOG_FORMAT)
    memory_model = ToyModel()
    planner = ToyPlanner()

"""Simulates a start with vLLM's own CUDA code. What runs in vLLM's environment is in `child`."""

import json
import os
from pathlib import Path

from profiler.architecture.model_folder import ModelFolder
from profiler.core.calibration import Calibration
from profiler.core.errors import SimulationError
from profiler.core.record import SIMULATED_LOG_MARK
from profiler.core.request import Request
from profiler.engines.base.install import Program
from profiler.engines.base.simulation import (
    ForkServer,
    Message,
    Simulation,
    SimulationContext,
    Simulator,
)
from profiler.engines.vllm.command_line import serve_flags
from profiler.engines.vllm.install.locate import managed_program
from profiler.engines.vllm.launch import PROBE_CLASS, PROBE_FOLDER
from profiler.engines.vllm.releases import NEWEST_RELEASE
from profiler.engines.vllm.simulation.overheads import Calibrated
from profiler.engines.vllm.simulation.result import STEPS, read_result
from profiler.hardware import Gpu

_CHILD_FOLDER = Path(__file__).parent / "child"
_ENV = {
    "PYTHONPATH": os.pathsep.join(map(str, (_CHILD_FOLDER, PROBE_FOLDER))),
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",  # a process with threads cannot be forked
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_PREFIX": f"{SIMULATED_LOG_MARK} ",  # on each line, so an excerpt has it too
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # as in the official image, whether or not nvcc is here
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # these two need a real interconnect
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
"""These hold whatever the request says."""
_INHERITED = ("LD_LIBRARY_PATH",)
"""Some builds of Python need it to start."""
_MULTIPROCESSORS = {70: 80, 75: 40, 80: 108, 86: 80, 89: 142, 90: 132, 120: 188, 121: 48}
"""Of a common GPU of each generation. A few small workspaces grow with it."""
_BLACKWELL_MULTIPROCESSORS = 148


class VllmSimulator(Simulator):
    def locate(self, version: str | None) -> Program:
        # Never the user's own: the libraries that are installed choose the kernels.
        return managed_program(version or NEWEST_RELEASE, "cuda")

    def simulate(
        self,
        request: Request,
        gpu: Gpu,
        program: Program,
        calibration: Calibration,
        context: SimulationContext,
    ) -> Simulation:
        request = request.replace(engine_version=program.version)
        settings = request.settings
        flags = serve_flags(settings.replace(revision=None), request.extra_args, program.version)
        with_code = bool(settings.trust_remote_code)
        folder = context.model_folder(request.model, settings.revision, with_code)
        server = _fork_server(request, gpu, program)
        job = {
            "log": str(context.log),
            "flags": [*flags, *_own_flags(folder)],
            "has_processor": folder.has_processor,
            "lacks_tensor_names": not folder.has_tensor_names
            and "quantization_config" in json.dumps(folder.config),
        }
        answer = _exchange(context, server, job, "importing vLLM or resolving the settings")
        if "draft" in answer:
            draft = context.model_folder(**answer["draft"], with_code=with_code)
            folder = folder._replace(warnings=folder.warnings + draft.warnings)
            answer = _exchange(context, server, {"folder": str(draft.path)}, STEPS["config"])
        calibrated = None
        if "resolved" in answer:
            calibrated = Calibrated.of(request, gpu, folder, answer["resolved"], calibration)
            overheads = {"overheads": calibrated.overheads}
            answer = _exchange(context, server, overheads, "loading and profiling the model")
        log = context.log.read_text("utf-8", "replace").splitlines()
        return read_result(request, gpu, folder, calibrated, answer["report"], log)


def _exchange(context: SimulationContext, server: ForkServer, sent: Message, step: str) -> Message:
    try:
        return context.exchange(server, sent)
    except SimulationError as error:
        raise SimulationError(f"The simulation failed while {step}. {error}") from error


def _fork_server(request: Request, gpu: Gpu, program: Program) -> ForkServer:
    sm = round(10 * (gpu.compute_capability or 0))
    described = {
        "name": gpu.nvml_name or gpu.name,
        "sm": sm,
        "total_bytes": gpu.total_bytes,
        "multiprocessors": _MULTIPROCESSORS.get(sm, _BLACKWELL_MULTIPROCESSORS),
    }
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    env |= request.env | _ENV | {"KVSCOPE_SIMULATED_GPU": json.dumps(described)}
    python = Path(program.command[0]).with_name("python")
    return ForkServer((str(python), "-P", "-m", "kvscope_simulator"), env)


def _own_flags(folder: ModelFolder) -> list[str]:
    """They come last, so that they replace any that the request has."""
    flags = [
        f"--model={folder.path}",
        "--load-format=dummy",
        f"--worker-extension-cls={PROBE_CLASS}",
    ]
    return flags if folder.has_tokenizer else [*flags, "--skip-tokenizer-init"]

"""How to start Transformers so that it can be measured. It serves no requests."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from profiler.core.machine import Machine
from profiler.core.settings import GRAPH_SETTINGS
from profiler.core.spec import RunSpec
from profiler.engines.base.launch import Launch, Launcher
from profiler.engines.transformers.job import job_of, with_workload

CHILD = Path(__file__).parent / "child" / "kvscope_generate.py"

_PRIVATE_ENV = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
_GPU_SETTINGS = (*GRAPH_SETTINGS, "gpu_memory_utilization")


class TransformersLauncher(Launcher):
    health_path = "/"
    memory_variable_names = re.compile(r"(PYTORCH|CUBLAS|CUDA_MODULE)_.*")

    def without_inert_settings(self, spec: RunSpec, machine: Machine) -> tuple[RunSpec, str | None]:
        settings, notes = with_workload(spec.settings, spec.workloads), []
        if spec.workloads:
            notes.append(
                "Transformers serves no requests: the workload only gives max_num_seqs and "
                "max_model_len where they are not set."
            )
        inert = [name for name in _GPU_SETTINGS if name in settings.given()]
        if inert and machine.backend == "cpu":
            settings = settings.replace(**dict.fromkeys(inert))
            notes.append(f"On a CPU, runs that differ only in {' or '.join(inert)} are one run.")
        changed = spec.model_copy(update={"settings": settings, "workloads": ()})
        return changed, " ".join(notes) or None

    def launch(self, spec: RunSpec, version: str | None, machine: Machine) -> Launch:
        settings, job = spec.settings, job_of(spec.settings, spec.extra_args, bool(machine.devices))
        decode = job.length - job.prompt
        notes = [f"It prefills {job.batch} × {job.prompt} tokens, then decodes {decode} more."]
        if spec.model_path and spec.model_path.is_file() and settings.load_format is None:
            settings = settings.replace(load_format="dummy")
            notes.append("The model is a config file alone, so its weights are random (dummy).")
        if job.capture_sizes:
            notes.append(f"It captures decode graphs for batches of {list(job.capture_sizes)}.")
        values = {
            "device": machine.backend,
            "batch": job.batch,
            "prompt": job.prompt,
            "decode": decode,
            "dtype": settings.dtype,
            "quantization": job.quantization,
            "utilization": settings.gpu_memory_utilization,
            "revision": settings.revision,
            "hf-overrides": settings.hf_overrides and json.dumps(settings.hf_overrides),
        }
        args = [f"--{name}={value}" for name, value in values.items() if value]
        args += ["--dummy"] if settings.load_format == "dummy" else []
        args += ["--trust-remote-code"] if settings.trust_remote_code else []
        args += ["--capture", *map(str, job.capture_sizes)] if job.capture_sizes else []
        return Launch(settings, tuple(args), _PRIVATE_ENV | spec.env, tuple(notes))

    def environment(self, inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
        # An install compiles no bytecode; the first start leaves what the later ones need.
        return {k: v for k, v in inherited.items() if k != "PYTHONDONTWRITEBYTECODE"} | launch.env

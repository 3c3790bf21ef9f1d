"""How to start vLLM so that it can be measured."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from profiler.architecture.model_folder import has_tokenizer
from profiler.core.errors import InputError
from profiler.core.machine import Machine
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.core.units import GIB, format_bytes
from profiler.engines.base.launch import Call, Launch, Launcher
from profiler.engines.vllm.command_line import serve_flags
from profiler.engines.vllm.one_host import SIZE_VARIABLE, refuse_other_hosts, with_sizes_as_settings
from profiler.engines.vllm.releases import traits_of

CPU_POOL_BYTES = GIB
"""Left alone, vLLM would take 92% of the host's memory and touch all of it at once."""

PROBE_FOLDER = Path(__file__).parent / "probe"
_LOOPBACK_FOLDER = Path(__file__).parent / "loopback"
PROBE_CLASS = "kvscope_probe.Probe"
_CPU_POOL_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"
_OTHER_ENGINES_QUANTIZATION = ("bitsandbytes-8bit", "bitsandbytes-fp4")

_PRIVATE_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_NOT_INHERITED = (
    _CPU_POOL_VARIABLE,  # silently overrides the pool size that we pass
    SIZE_VARIABLE,
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_CONFIGURE_LOGGING",
    "TQDM_DISABLE",  # the progress bar marks the start of graph capture
    "PYTHONDONTWRITEBYTECODE",  # triples the CPU time of a start
)


class VllmLauncher(Launcher):
    prefix_cache_reset = Call("/reset_prefix_cache", {})
    memory_variable_names = re.compile(r"(VLLM|PYTORCH|NCCL|CUBLAS|CUDA_MODULE)_.*")

    def with_sizes_as_settings(self, spec: RunSpec) -> RunSpec:
        return with_sizes_as_settings(spec)

    def launch(self, spec: RunSpec, version: str | None, machine: Machine) -> Launch:
        if spec.settings.quantization in _OTHER_ENGINES_QUANTIZATION:
            raise InputError(
                f"vLLM has no quantization {spec.settings.quantization}. Its `bitsandbytes` is "
                "4-bit NF4: use that, or a checkpoint that is already quantized."
            )
        traits = traits_of(version)
        settings, notes = _with_model_defaults(spec)
        env = _PRIVATE_ENV | {
            "PYTHONUNBUFFERED": "1",  # a phase is timed by when its log line arrives
            "VLLM_LOGGING_LEVEL": traits.breakdown_log_level if version else "DEBUG",
        }
        if machine.backend == "cpu":
            settings, cpu_notes = _with_cpu_defaults(settings, spec.env)
            notes += cpu_notes
            env |= _cpu_env(settings, machine)
        args = serve_flags(settings, spec.extra_args, version)
        refuse_other_hosts(settings, args, spec.env)
        if traits.has_probe_route:
            args += ("--worker-extension-cls", PROBE_CLASS)
            env["VLLM_SERVER_DEV_MODE"] = "1"
        folders = (PROBE_FOLDER, *([_LOOPBACK_FOLDER] if _has_engines(settings) else []))
        return Launch(settings.redacted(), args, env | spec.env, tuple(notes), folders=folders)

    def environment(self, inherited: Mapping[str, str], launch: Launch) -> dict[str, str]:
        env = {name: value for name, value in inherited.items() if name not in _NOT_INHERITED}
        env |= launch.env
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [env.get("PYTHONPATH"), *map(str, launch.folders)])
        )
        return env

    def empty_cache_env(self, folder: Path) -> dict[str, str]:
        return {
            "VLLM_CACHE_ROOT": str(folder / "vllm"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
        }

    def api_key(self, args: Sequence[str], env: Mapping[str, str]) -> str | None:
        return _api_key_flag(args) or env.get("VLLM_API_KEY")

    def was_reset(self, answer: str) -> bool:
        """Older releases answer with no body. They fail only while a request holds blocks."""
        return not re.search(r'"success":\s*false', answer)


def _has_engines(settings: Settings) -> bool:
    return (settings.data_parallel_size or 1) > 1


def _api_key_flag(args: Sequence[str]) -> str | None:
    for arg, following in zip(args, [*args[1:], None], strict=False):
        name, equals, value = arg.partition("=")
        if name.replace("_", "-") == "--api-key":
            return value if equals else following
    return None


def _with_model_defaults(spec: RunSpec) -> tuple[Settings, list[str]]:
    settings, path, notes = spec.settings, spec.model_path, []
    if path is None:
        return settings, []
    is_config = path.is_file() and path.suffix != ".gguf"
    if is_config and settings.load_format is None:
        settings = settings.replace(load_format="dummy")
        notes.append("The model is a config file alone, so its weights are random (dummy).")
    lacks_tokenizer = is_config or (path.is_dir() and not has_tokenizer(path))
    if lacks_tokenizer and settings.skip_tokenizer_init is None:
        settings = settings.replace(skip_tokenizer_init=True)
    return settings, notes


def _with_cpu_defaults(settings: Settings, env: Mapping[str, str]) -> tuple[Settings, list[str]]:
    if _CPU_POOL_VARIABLE in env:
        raise InputError(
            f"{_CPU_POOL_VARIABLE} silently overrides the KV size that vLLM is given. "
            "Remove it from `env` and set kv_cache_memory_bytes."
        )
    notes = []
    settings = settings.replace(cudagraph_mode=None)
    if settings.kv_cache_memory_bytes is None:
        settings = settings.replace(kv_cache_memory_bytes=CPU_POOL_BYTES)
        notes.append(
            f"On a CPU the KV pool is bounded at {format_bytes(CPU_POOL_BYTES)}; "
            "kv_cache_memory_bytes changes that."
        )
    if settings.gpu_memory_utilization is not None:
        notes.append("gpu_memory_utilization has no effect on a CPU, where the pool is bounded.")
    if settings.enforce_eager is None:
        settings = settings.replace(enforce_eager=True)  # compiling takes minutes on a CPU
    return settings, notes


def _cpu_env(settings: Settings, machine: Machine) -> dict[str, str]:
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # one rank needs no worker process of its own
    if settings.device_count > 1:
        # vLLM's own binding wants a NUMA node per rank.
        threads = max(1, (machine.cpu_count or 1) // settings.device_count)
        env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    if _has_engines(settings):
        # Rank n takes the n-th NUMA node of this list, and they may all be the same.
        env["CPU_VISIBLE_MEMORY_NODES"] = ",".join("0" * settings.device_count)
    return env

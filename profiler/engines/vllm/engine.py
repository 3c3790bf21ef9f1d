"""vLLM, behind the interface in `engines.base`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from profiler.engines.base import Call, Engine
from profiler.engines.vllm import launch, metrics, witnesses
from profiler.engines.vllm.log import VllmLogReader


class Vllm:
    health_path = "/health"
    metrics_path = "/metrics"
    documents: Mapping[str, Call] = MappingProxyType(
        {
            witnesses.PROBE_FILE: Call("/collective_rpc", {"method": "kvscope_probe"}),
            witnesses.METRICS_FILE: Call(metrics_path),
            witnesses.VERSION_FILE: Call("/version"),
        }
    )

    without_inert_settings = staticmethod(launch.without_graph_settings)
    environment = staticmethod(launch.server_environment)
    memory_variables = staticmethod(launch.memory_variables)
    empty_cache_env = staticmethod(launch.empty_cache_env)
    launch = staticmethod(launch.plan_launch)
    read_load = staticmethod(metrics.read_load)
    testimonies = staticmethod(witnesses.hear_witnesses)

    def new_log_reader(self) -> VllmLogReader:
        return VllmLogReader()

    def address_args(self, host: str, port: int) -> tuple[str, ...]:
        return "--host", host, "--port", str(port)

    def completion(
        self,
        model: str,
        prompt: Sequence[int],
        output_tokens: int,
        args: Sequence[str],
        env: Mapping[str, str],
    ) -> Call:
        body = {
            "model": model,
            "prompt": list(prompt),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        key = _api_key(args) or env.get("VLLM_API_KEY")
        return Call("/v1/completions", body, {"Authorization": f"Bearer {key}"} if key else {})


def _api_key(args: Sequence[str]) -> str | None:
    for arg, following in zip(args, [*args[1:], None], strict=False):
        name, equals, value = arg.partition("=")
        if name.replace("_", "-") == "--api-key":
            return value if equals else following
    return None


ENGINE: Engine = Vllm()

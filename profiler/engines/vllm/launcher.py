"""Starts vLLM and sends it requests."""

from collections.abc import Mapping, Sequence

from profiler.engines.base.launch import Call
from profiler.engines.vllm import launch


class VllmLauncher:
    health_path = "/health"

    without_inert_settings = staticmethod(launch.without_graph_settings)
    environment = staticmethod(launch.server_environment)
    memory_variables = staticmethod(launch.memory_variables)
    empty_cache_env = staticmethod(launch.empty_cache_env)
    launch = staticmethod(launch.plan_launch)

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

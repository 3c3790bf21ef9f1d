"""Starts TGI and sends it requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from profiler.engines.base.launch import Call
from profiler.engines.tgi import launch
from profiler.engines.tgi.flags import given_options


class TgiLauncher:
    health_path = "/health"

    without_inert_settings = staticmethod(launch.with_graphs_that_tgi_has)
    environment = staticmethod(launch.server_environment)
    memory_variables = staticmethod(launch.memory_variables)
    empty_cache_env = staticmethod(launch.empty_cache_env)
    launch = staticmethod(launch.plan_launch)

    def address_args(self, host: str, port: int) -> tuple[str, ...]:
        return "--hostname", host, "--port", str(port)

    def completion(
        self,
        model: str,
        prompt: Sequence[int],
        output_tokens: int,
        args: Sequence[str],
        env: Mapping[str, str],
    ) -> Call:
        """TGI takes only text. Each number makes a token or more, and `truncate` cuts the rest."""
        body = {
            "inputs": " ".join(map(str, prompt)),
            "parameters": {
                "truncate": len(prompt),
                "max_new_tokens": output_tokens,
                "do_sample": False,
                "details": True,
            },
        }
        key = given_options(args, env).get("--api-key")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return Call("/generate_stream", body, headers, _as_openai_event)


def _as_openai_event(event: dict[str, Any]) -> dict[str, Any]:
    if "error" in event:  # TGI reports these inside the stream, after HTTP 200
        return event
    details = event.get("details") or {}
    usage = {
        "prompt_tokens": details.get("input_length"),  # not in TGI 2.2
        "completion_tokens": details.get("generated_tokens"),
    }
    return {"choices": [event.get("token")], "usage": usage if details else None}

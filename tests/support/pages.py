"""A server of fixed status pages, on loopback. Its figures are made up."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def vllm_metrics(
    usage=0.0, preemptions=0, running=0, engines=1, waiting=0, finished=None, **labels
):
    """`finished` is the count of requests, with the mean tokens of a prompt and of an answer."""
    config = {"block_size": 16, "num_gpu_blocks": 2048, "gpu_memory_utilization": 0.9} | labels
    pairs = ",".join(f'{name}="{value}"' for name, value in config.items())
    gauges = {
        "kv_cache_usage_perc": usage,
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "num_preemptions_total": preemptions,
    }
    if finished:
        count, prompt, output = finished
        gauges["request_prompt_tokens_count"] = count
        gauges["request_prompt_tokens_sum"] = count * prompt
        gauges["request_generation_tokens_sum"] = count * output
    lines = (
        f'vllm:{name}{{engine="{engine}",model_name="served"}} {value}\n'
        for name, value in gauges.items()
        for engine in range(engines)
    )
    return "".join(lines) + f"vllm:cache_config_info{{{pairs}}} 1.0\n"


def vllm_pages(metrics=None, model="Qwen/Qwen3-8B", version="0.19.0"):
    card = {"id": "served", "root": model, "owned_by": "vllm", "max_model_len": 8192}
    return {
        "/metrics": metrics or vllm_metrics(),
        "/version": json.dumps({"version": version}),
        "/v1/models": json.dumps({"data": [card]}),
    }


class PageServer(ThreadingHTTPServer):
    """A page is a text or an HTTP status. A list gives one per request, and its last for ever."""

    def __init__(self, pages, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.key, self.requests = pages, key, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        page = server.pages.get(self.path, 404)
        if isinstance(page, list):
            page = page.pop(0) if len(page) > 1 else page[0]
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            page = 401
        self.send_response(page if isinstance(page, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(b"" if isinstance(page, int) else page.encode())

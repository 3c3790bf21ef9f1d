"""Says what the Transformers child would on a GPU. Its figures are made up, and no measurement."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.nvml import StandInNvml

MIB = 2**20
WEIGHTS, CACHE, GRAPHS = 2048 * MIB, 512 * MIB, 96 * MIB


def main(args):
    (device,) = StandInNvml.from_env().visible_devices()
    figures = {}

    def step(phase, name=None, size=0):
        time.sleep(0.05)
        print(f"kvscope: {json.dumps({'phase': phase, 'figures': figures})}", flush=True)
        time.sleep(0.05)
        if name:
            device.allocate(size)
            figures[name] = size

    step("load", "weights_bytes", WEIGHTS)
    step("profile")
    step("kv_allocation", "kv_cache_bytes", CACHE)
    if "--capture" in args:
        step("graph_capture", "cuda_graph_bytes", GRAPHS)
    step("idle")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"figures": figures, "dtype": "bfloat16"}).encode())

    HTTPServer(("127.0.0.1", int(args[args.index("--port") + 1])), Handler).serve_forever()


if __name__ == "__main__":
    main(sys.argv)

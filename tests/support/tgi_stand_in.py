"""A stand-in for `text-generation-launcher`. Its figures are made up, and are never a measurement.

As in TGI, each shard is a process in a group of its own, and any flag can come from the variable
of the same name. Its first argument is the release to imitate, 2.2.0 or 3.3.7. STAND_IN_FAULT
takes the words that `fault(...)` is asked about, and STAND_IN_SEEN names a file for what it got.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.nvml import StandInNvml

MIB = 2**20
WEIGHTS, POOL, BYTES_PER_GRAPH = 2048 * MIB, 4096 * MIB, 24 * MIB
POOL_TOKENS = 32_768
REPORTED = {"2.2.0": "2.2.1-dev0", "3.3.7": "3.3.6-dev0"}
ROUTER = "text_generation_router: router/src/main.rs:1"


def install(folder, release):
    """Put the launcher of that release in `folder`."""
    program = folder / "text-generation-launcher"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" {release} "$@"\n')
    program.chmod(0o755)
    return program


def fault(name):
    return name in os.environ.get("STAND_IN_FAULT", "").split(",")


def log(text, target="text_generation_launcher", level="INFO"):
    print(f"2025-01-01T00:00:00.000000Z {level:>5} {target}: {text}", flush=True)


def parse_args(release, argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    version = f"text-generation-launcher {REPORTED[release]}"
    parser.add_argument("--version", action="version", version=version)

    def flag(name, kind=str, default=None, **options):
        default = os.environ.get(name.upper().replace("-", "_"), default)
        parser.add_argument(f"--{name}", type=kind, default=default, **options)

    for name in ("model-id", "revision", "shard-uds-path", "dtype", "quantize"):
        flag(name)
    for name in ("port", "master-port", "num-shard", "max-batch-size"):
        flag(name, int)
    flag("hostname", choices=["127.0.0.1"], required=True)
    flag("max-input-tokens", int, 4095)
    flag("max-total-tokens", int, 4096)
    flag("max-batch-prefill-tokens", int, 4145)
    flag("max-concurrent-requests", int, 128)
    flag("cuda-memory-fraction", float, 1.0)
    flag("cuda-graphs", default="1,2,4,8,16,32")
    if release == "2.2.0":
        flag("disable-usage-stats", default="false")
    else:
        flag("usage-stats", default="on")
        flag("prometheus-port", int, 9000)
        for name in ("kv-cache-dtype", "api-key"):
            flag(name)
    return parser.parse_args(argv)


def info(release, args):
    shared = {
        "model_id": args.model_id,
        "model_sha": None,
        "max_concurrent_requests": args.max_concurrent_requests,
        "max_best_of": 2,
        "max_stop_sequences": 4,
        "max_input_tokens": args.max_input_tokens,
        "max_total_tokens": args.max_total_tokens,
        "validation_workers": 2,
        "max_client_batch_size": 4,
        "router": "text-generation-router",
        "version": REPORTED[release],
    }
    only_old = {
        "model_dtype": "torch.float16",
        "model_device_type": "cuda",
        "waiting_served_ratio": 0.3,
        "max_batch_total_tokens": POOL_TOKENS,
        "max_waiting_tokens": 20,
        "max_batch_size": args.max_batch_size,
    }
    return shared | only_old if release == "2.2.0" else shared


def events(release, args, body):
    """Each character counts as a token, so a prompt is as long as asked only through `truncate`."""
    wanted = body["parameters"]
    length = min(len(body["inputs"]), wanted.get("truncate") or 2**32)
    if length > args.max_input_tokens or length + wanted["max_new_tokens"] > args.max_total_tokens:
        yield {"error": "Input validation error: too many tokens", "error_type": "validation"}
        return
    count = 2 if fault("early_eos") else wanted["max_new_tokens"]
    token = {"id": 7, "text": "a", "logprob": -0.5, "special": False}
    for index in range(1, count):
        yield {"index": index, "token": token, "generated_text": None}
    reason = "eos_token" if fault("early_eos") else "length"
    details = {"finish_reason": reason, "generated_tokens": count, "seed": None}
    details |= {} if release == "2.2.0" else {"input_length": length}
    last = {"index": count, "token": token, "generated_text": "a" * count}
    yield last | {"details": details} if wanted.get("details") else last


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        server = self.server
        pages = {
            "/health": "",
            "/info": json.dumps(info(server.release, server.args)),
            "/metrics": f"tgi_batch_current_size {len(server.running)}\n",
        }
        self.answer(200 if self.path in pages else 404, pages.get(self.path, ""))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = getattr(server.args, "api_key", None)
        if self.path != "/generate_stream":
            return self.answer(404)
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer(401)
        self.answer(200)
        server.running.add(self)
        for event in events(server.release, server.args, body):
            time.sleep(0.02)
            self.wfile.write(f"data:{json.dumps(event)}\n\n".encode())
        return server.running.remove(self)


class Shards:
    def __init__(self, count):
        nvml = StandInNvml.from_env()
        self.devices = nvml.visible_devices() if nvml else []
        self.processes = [subprocess.Popen(["sleep", "600"], process_group=0) for _ in range(count)]

    def allocate(self, size):
        time.sleep(0.04)
        for device, process in zip(self.devices, self.processes, strict=False):
            device.allocate(size, pid=process.pid)
        time.sleep(0.04)

    def stop(self, status):
        for process in self.processes:
            process.kill()
            process.wait()
        os._exit(status)


def start(release, args, shards):
    log(f"Args {{\n    max_total_tokens: Some(\n        {args.max_total_tokens},\n    ),\n}}")
    log("Starting shard rank=0", "shard-manager: text_generation_launcher")
    shards.allocate(WEIGHTS)
    log("Shard ready in 1.0s rank=0", "shard-manager: text_generation_launcher")
    log("Starting Webserver")
    log("Warming up model", ROUTER)
    if fault("hang"):
        time.sleep(3600)
    if fault("oom_warmup"):
        log(
            f"Server error: Not enough memory to handle {args.max_batch_prefill_tokens} prefill "
            "tokens. You need to decrease `--max-batch-prefill-tokens`",
            ROUTER,
            "ERROR",
        )
        log("Webserver Crashed", level="ERROR")
        shards.stop(1)
    shards.allocate(POOL)
    if release != "2.2.0":
        log(f"KV-cache blocks: {POOL_TOKENS}, size: 1")
    if sizes := sorted(filter(None, map(int, args.cuda_graphs.split(","))), reverse=True):
        log(f"Cuda Graphs are enabled for sizes {sizes}")
        shards.allocate(BYTES_PER_GRAPH * len(sizes))
    else:
        log("Cuda Graphs are disabled (CUDA_GRAPHS=None).")
    log(f"Setting max batch total tokens to {POOL_TOKENS}", ROUTER)


def main(release, *argv):
    args = parse_args(release, argv)
    shards = Shards(args.num_shard)
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN if fault("ignore_term") else lambda *_: shards.stop(0)
    )
    if seen := os.environ.get("STAND_IN_SEEN"):
        pids = [os.getpid(), *(process.pid for process in shards.processes)]
        with Path(seen).open("a") as file:
            print(
                json.dumps({"args": vars(args), "env": dict(os.environ), "pids": pids}), file=file
            )
    start(release, args, shards)
    server = ThreadingHTTPServer((args.hostname, args.port), Handler)
    server.release, server.args, server.running = release, args, set()
    log("Connected", ROUTER)
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

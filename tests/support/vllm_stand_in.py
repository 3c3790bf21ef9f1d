"""A stand-in for `vllm serve` on a GPU. Its figures are made up, and are never a measurement.

It walks through vLLM's phases, takes memory on the stand-in NVML if there is one, and serves the
routes that kvscope uses. Variables named STAND_IN_* change its behaviour:

    VERSION    0.19.0 sizes the pool before graph capture; 0.35.0 (the default) after it
    FAULT      one of the words that `fault(...)` is asked about below
    START_S    how long a start takes
    TOKEN_S    how long a token takes
    MOST_SEQS  above this max_num_seqs, it runs out of memory under load
    MOST_RUNNING  with more requests than this at once, it runs out of memory
    PORT_FILE  the first start writes its port there, and waits until the file is emptied
    PIDS       a file to which it adds the ids of its processes
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, product
from math import ceil
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.nvml import StandInNvml

MIB, GIB = 2**20, 2**30
CONTEXT = 512 * MIB
WEIGHTS = 2 * GIB + 12_345
NON_TORCH = 256 * MIB
ACTIVATION = 768 * MIB
GRAPHS = 384 * MIB
CACHED = 600 * MIB  # what warm-up leaves in torch's cache, unless a capture or sizing empties it
DRAFTER, DRAFTER_KV_SHARE = 512 * MIB, 0.125
LORA = 64 * MIB
FEWER_BLOCKS = 100  # each data-parallel engine has so many fewer than the one before
BUDGET = 8 * GIB
BLOCK_SIZE = 16
BLOCK_BYTES = 2 * MIB
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB."

VERSION = os.environ.get("STAND_IN_VERSION", "0.35.0")
IS_EXTENSIBLE = VERSION == "0.35.0"
STEP_S = float(os.environ.get("STAND_IN_START_S", 0.35)) / 7


def fault(name):
    return name in os.environ.get("STAND_IN_FAULT", "").split(",")


def gib(size):
    return round(size / GIB, 2)


def log(text, level="INFO", process="EngineCore pid=1"):
    if level != "DEBUG" or os.environ.get("VLLM_LOGGING_LEVEL") == "DEBUG":
        print(f"({process}) {level} 01-01 00:00:00 [core.py:1] {text}", flush=True)


def die(message):
    log(message, "ERROR")
    print("RuntimeError: Engine core initialization failed. See root cause above.", flush=True)
    os._exit(1)


class Cache:
    """Requests share the full blocks of a common prefix. One that finds no block is preempted."""

    def __init__(self, blocks):
        self.blocks = blocks
        self.lock = threading.Lock()
        self.cached = set()
        self.held = {}
        self.waiting = self.preemptions = self.queries = self.hits = 0

    def look_up(self, prompt):
        ends = range(BLOCK_SIZE, len(prompt) + 1, BLOCK_SIZE)
        blocks = {hash(tuple(prompt[:end])) for end in ends}
        with self.lock:
            self.queries += len(prompt)
            self.hits += BLOCK_SIZE * len(blocks & self.cached)
            self.cached |= blocks
        return blocks

    def used(self):
        return len(set().union(*self.held.values()))

    def hold(self, request, prompt_blocks, tokens):
        own = range(len(prompt_blocks), ceil(tokens / BLOCK_SIZE))
        blocks = prompt_blocks | {(request, index) for index in own}
        while True:
            with self.lock:
                was_running = request in self.held
                self.held[request] = blocks
                if self.used() <= self.blocks:
                    return
                del self.held[request]
                self.preemptions += was_running
                self.waiting += 1
            time.sleep(0.02)
            with self.lock:
                self.waiting -= 1

    def free(self, request):
        with self.lock:
            del self.held[request]

    def reset(self):
        with self.lock:
            if self.held or fault("reset"):
                return False
            self.cached.clear()
            return True

    def gauges(self):
        with self.lock:
            return {
                "kv_cache_usage_perc": self.used() / self.blocks,
                "num_requests_running": len(self.held),
                "num_requests_waiting": self.waiting,
                "num_preemptions_total": self.preemptions,
                "prefix_cache_queries_total": self.queries,
                "prefix_cache_hits_total": self.hits,
            }


class Engine:
    def __init__(self, args, index):
        self.args, self.index = args, index
        self.drafter = DRAFTER if args.speculative_config else 0
        self.lora = LORA if args.enable_lora else 0
        self.weights = WEIGHTS + self.drafter + self.lora
        mode = json.loads(args.compilation_config).get("cudagraph_mode", "FULL_AND_PIECEWISE")
        self.mode = "NONE" if args.enforce_eager else mode
        self.graphs = 0 if self.mode == "NONE" else GRAPHS
        room = (
            BUDGET - self.weights - NON_TORCH - ACTIVATION - (self.graphs if IS_EXTENSIBLE else 0)
        )
        self.blocks = (args.kv_cache_memory_bytes or room) // BLOCK_BYTES - index * FEWER_BLOCKS
        self.cached = 0 if self.graphs or IS_EXTENSIBLE else CACHED
        self.cache = Cache(self.blocks - 1)
        nvml = StandInNvml.from_env()
        visible = nvml.visible_devices() if nvml else []
        each = len(visible) // args.data_parallel_size
        self.devices = visible[index * each : (index + 1) * each]

    def log(self, text, level="INFO"):
        suffix = f"_DP{self.index}" if self.args.data_parallel_size > 1 else ""
        log(text, level, f"EngineCore{suffix} pid={self.index + 1}")

    def step(self, name, size):
        time.sleep(STEP_S / 2)
        if fault(f"oom_{name}"):
            die(OUT_OF_MEMORY)
        for device in self.devices:
            device.allocate(size)
        time.sleep(STEP_S / 2)

    def compile(self):
        marker = Path(os.environ.get("VLLM_CACHE_ROOT", "/nonexistent"), "compiled")
        if marker.exists():
            self.log(
                "Directly load the compiled graph(s) for compile range (1, 2048) from the cache"
            )
            return
        self.log("Compiling a graph for compile range (1, 2048) takes 1.00 s")
        if "VLLM_CACHE_ROOT" in os.environ:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def log_capacity(self):
        length = self.args.max_model_len
        concurrency = self.blocks / ceil(length / BLOCK_SIZE)
        if concurrency < 1:
            die(
                "ValueError: 9 GiB is needed, which is larger than the available KV cache memory. "
                f"The estimated maximum model length is {self.blocks * BLOCK_SIZE}."
            )
        self.log(f"GPU KV cache size: {self.blocks * BLOCK_SIZE:,} tokens")
        self.log(f"Maximum concurrency for {length:,} tokens per request: {concurrency:.2f}x")

    def start(self):
        pool = self.blocks * BLOCK_BYTES
        self.log(f"non-default args: {vars(self.args)}; token {os.environ.get('HF_TOKEN')}")
        self.log(f"Initializing a V1 LLM engine (v{VERSION}) with config: device_config=cuda, ")
        self.step("context", CONTEXT)
        self.log("Starting to load model...")
        self.step("load", self.weights)
        self.log(f"Model loading took {gib(self.weights)} GiB memory and 1.0 seconds")
        self.compile()
        self.step("profile", NON_TORCH + ACTIVATION)
        self.step("release", -ACTIVATION)
        self.log(f"Available KV cache memory: {gib(pool + (GIB if IS_EXTENSIBLE else 0))} GiB")
        if not IS_EXTENSIBLE:
            self.log_capacity()
            self.step("pool", pool)
        if self.graphs:
            print("\rCapturing CUDA graphs:   0%| | 0/3 [00:00<?, ?it/s]", end="", flush=True)
            self.step("graph_capture", self.graphs)
            self.log(f"Graph capturing finished in 1 secs, took {gib(self.graphs)} GiB")
        self.log_breakdown()
        self.step("warmup", self.cached)
        if IS_EXTENSIBLE:
            self.log(
                "Memory after warmup: 9 GiB free, 0.0 GiB committed to the KV cache, "
                f"{gib(ACTIVATION)} GiB kept for transient activations"
            )
            self.log_capacity()
            self.step("pool", pool)
            self.log(f"Extended KV cache to {self.blocks} blocks ({gib(pool)} GiB).")
        self.log("init engine (profile, create kv cache, warmup model) took 1.00 s")

    def log_breakdown(self):
        parts = (
            f"{gib(self.weights + NON_TORCH)} GiB for consumed memory (weights + non-torch), "
            f"{gib(ACTIVATION / 2)} GiB for peak activation"
            if IS_EXTENSIBLE
            else f"{gib(self.weights)} GiB for weight, {gib(ACTIVATION)} GiB for peak activation, "
            f"{gib(NON_TORCH)} GiB for non-torch memory"
        )
        self.log(
            f"Desired GPU memory utilization is (0.1, {gib(BUDGET)} GiB). Actual usage is {parts}, "
            f"and {gib(self.graphs)} GiB for CUDAGraph memory.",
            "INFO" if IS_EXTENSIBLE else "DEBUG",
        )

    def probe(self, rank):
        pool = self.blocks * BLOCK_BYTES
        by_version = (
            {
                "kv_storage_bytes": pool + GIB,
                "extensible_physical_bytes": pool,
                "extensible_block_bytes": BLOCK_BYTES,
                "extensible_transient_bytes": ACTIVATION,
                "peak_activation_memory": ACTIVATION // 2,
                "total_consumed": self.weights + NON_TORCH,
            }
            if IS_EXTENSIBLE
            else {
                "kv_storage_bytes": pool,
                "peak_activation_memory": ACTIVATION,
                "non_torch_memory": NON_TORCH,
            }
        )
        return by_version | {
            "rank": rank,
            "engine": self.index,
            "ranks_per_engine": self.args.tensor_parallel_size,
            "device": "cuda",
            "drafter_weights_bytes": self.drafter,
            "drafter_kv_share": DRAFTER_KV_SHARE if self.drafter else 0,
            "lora_bytes": self.lora,
            "torch_cache_bytes": self.cached,
            "model_memory_usage": self.weights,
            "kv_blocks": self.blocks,
            "kv_bytes_per_token": BLOCK_BYTES // BLOCK_SIZE,
            "requested_memory": BUDGET,
            "cudagraph_mode": self.mode,
        }


def metrics(engines):
    labels = f'block_size="{BLOCK_SIZE}",num_gpu_blocks="{sum(each.blocks for each in engines)}"'
    gauges = (
        f'vllm:{name}{{engine="{engine.index}"}} {n}\n'
        for engine in engines
        for name, n in engine.cache.gauges().items()
    )
    return f"vllm:cache_config_info{{{labels}}} 1\n" + "".join(gauges)


def probe(engines):
    """As in vLLM, only the first engine's answer is returned. The probe prints the others."""
    ranks = range(engines[0].args.tensor_parallel_size)
    for engine, rank in product(engines[1:], ranks):
        print(f"kvscope_probe {json.dumps(engine.probe(rank))}", flush=True)
    return [engines[0].probe(rank) for rank in ranks]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path == "/metrics":
            self.answer(200, "<html" if fault("metrics") else metrics(self.server.engines))
        else:
            self.answer(200, json.dumps({"version": VERSION}))

    def do_POST(self):
        engines = self.server.engines
        engine = engines[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/collective_rpc":
            self.answer(500 if fault("probe") else 200, json.dumps({"results": probe(engines)}))
        elif self.path == "/reset_prefix_cache":
            self.answer(200, json.dumps({"success": all(each.cache.reset() for each in engines)}))
        elif (
            engine.args.api_key
            and self.headers["Authorization"] != f"Bearer {engine.args.api_key[0]}"
        ):
            self.answer(401)
        elif len(body["prompt"]) + body["max_tokens"] > engine.args.max_model_len:
            self.answer(400, "This model's maximum context length is exceeded")
        else:
            self.generate(next(self.server.turns), body["prompt"], body["max_tokens"])

    def generate(self, engine, prompt, output_tokens):
        most = int(os.environ.get("STAND_IN_MOST_SEQS", 2**20))
        if fault("oom_serving") or engine.args.max_num_seqs > most:
            die(OUT_OF_MEMORY)
        if fault("crash_serving"):
            os.kill(os.getpid(), signal.SIGKILL)
        self.answer(200)
        prompt_blocks = engine.cache.look_up(prompt)
        try:
            for produced in range(output_tokens):
                engine.cache.hold(id(self), prompt_blocks, len(prompt) + produced)
                if len(engine.cache.held) > int(os.environ.get("STAND_IN_MOST_RUNNING", 2**20)):
                    die(OUT_OF_MEMORY)
                self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')
                time.sleep(
                    3600 if fault("hang_serving") else float(os.getenv("STAND_IN_TOKEN_S", 0.03))
                )
        finally:
            engine.cache.free(id(self))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": output_tokens}
        self.wfile.write(f"data: {json.dumps({'usage': usage})}\n\ndata: [DONE]\n\n".encode())


def parse_args():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--host", choices=["127.0.0.1"], required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--max-model-len", type=int, default=1024)
    parser.add_argument("--kv-cache-memory-bytes", type=int)
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--speculative-config")
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--compilation-config", default="{}")
    parser.add_argument("--enforce-eager", action="store_true")
    parser.add_argument("--api-key", nargs="+")
    return parser.parse_known_args()[0]


def offer_port(port):
    path = Path(os.environ.get("STAND_IN_PORT_FILE", os.devnull))
    if not path.exists():
        path.write_text(str(port))
        while path.read_text():
            time.sleep(0.01)


def serve(args, engines):
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer.allow_reuse_port = fault("reuse_port")
    if fault("binds_late"):  # as uvicorn does, though it is quicker
        print("INFO:     Application startup complete.", flush=True)
        time.sleep(2)
    server = ThreadingHTTPServer((args.host, args.port), Handler)
    server.engines, server.turns = engines, cycle(engines)
    print("INFO:     Application startup complete.", flush=True)
    threading.Thread(target=server.serve_forever).start()


def note_start(pids):
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with pids.open("a") as file:
        print(os.getpid(), worker.pid, file=file)
    starts = len(pids.read_text().splitlines())
    if fault("port_taken_once") and starts == 1:
        sys.exit("OSError: [Errno 98] Address already in use")
    if fault("hang_second") and starts == 2:
        time.sleep(3600)
    if fault("killed_second") and starts == 2:
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    args = parse_args()
    offer_port(args.port)
    if pids := os.environ.get("STAND_IN_PIDS"):
        note_start(Path(pids))
    if fault("ignore_term"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if fault("crash"):
        die("ImportError: No module named 'flash_attn'")
    if fault("hang"):
        time.sleep(3600)
    engines = [Engine(args, index) for index in range(args.data_parallel_size)]
    for _ in range(2000 * fault("flood")):
        print("x" * 40_000)
    for device in engines[0].devices * fault("leak"):
        device.add_used(GIB)
    for engine in engines:
        engine.start()
    serve(args, engines)


if __name__ == "__main__":
    main()

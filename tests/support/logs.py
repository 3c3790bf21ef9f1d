"""Logs in the engines' formats. Their figures are made up, and are never a measurement."""

OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total "
    "capacity of 21.98 GiB of which 256.00 MiB is free."
)
READY = "(APIServer pid=1) INFO:     Application startup complete."


def vllm_line(text, level="INFO", process="EngineCore pid=7"):
    return f"({process}) {level} 01-02 03:04:05 [core.py:1] {text}"


def vllm_opening(model="Qwen/Qwen3-8B", **arguments):
    server = {"process": "APIServer pid=1"}
    return [
        vllm_line("vLLM API server version 0.12.0", **server),
        vllm_line(f"non-default args: { {'model': model} | arguments }", **server),
        vllm_line(f"Starting to load model {model}..."),
    ]


def vllm_log(tokens=24_576, **arguments):
    figures = (
        "Model loading took 15.27 GiB memory and 3.0 seconds",
        f"Available KV cache memory: {tokens * 147_456 / 2**30:.2f} GiB",
        f"GPU KV cache size: {tokens:,} tokens",
        f"Maximum concurrency for 8,192 tokens per request: {tokens / 8192:.2f}x",
        "Directly load the compiled graph(s) from the cache",
        "Graph capturing finished in 4 secs, took 0.50 GiB",
    )
    return [*vllm_opening(max_model_len=8192, **arguments), *map(vllm_line, figures), READY]


def tgi_log(tokens=20_000):
    launcher = "2025-01-02T03:04:05.000000Z  INFO text_generation_launcher: "
    router = "2025-01-02T03:04:09.000000Z  INFO text_generation_router: router/src/main.rs:1: "
    return [
        f"{launcher}Args {{",
        '    model_id: "meta-llama/Llama-3.1-8B-Instruct",',
        "    max_total_tokens: Some(",
        "        4000,",
        "    ),",
        "    api_key: Some(",
        '        "open-sesame-1234",',
        "    ),",
        "    usage_stats: Off,",
        "}",
        f"{launcher}Starting shard rank=0",
        f"{launcher}Shard ready in 1.0s rank=0",
        f"{router}Warming up model",
        f"{router}Setting max batch total tokens to {tokens}",
        f"{router}Connected",
    ]


def text_of(lines):
    return "".join(f"{line}\n" for line in lines)

"""Time the first point of a simulated sweep of a dense 8B model beside each further point.

It exits 1 on a miss. vLLM is installed beforehand, which is not timed.
"""

import os
import sys
import time
from statistics import mean

from profiler.api.arguments import to_stderr
from profiler.capture.install import EngineChoice, ensure_installed
from profiler.engines.registry import simulator_of
from profiler.estimate import load_calibration, read_request
from profiler.runner.simulate import Simulations

MOST_SHARE, MOST_BYTES = 1 / 3, 2 * 10**9
POINTS = [
    {"max_model_len": length, "max_num_seqs": batch}
    for length in (8192, 32768)
    for batch in (1024, 256, 64)
]


def main() -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    ensure_installed(EngineChoice(**vars(simulator_of("vllm").locate(None))), to_stderr)
    seconds, peaks = [], []
    with Simulations(to_stderr) as simulations:
        for settings in POINTS:
            request = read_request({"model": "Qwen/Qwen3-8B", "gpu": "h100", "settings": settings})
            began = time.perf_counter()
            tokens = simulations.predict(request, load_calibration(None)).predicted.kv_cache_tokens
            seconds.append(time.perf_counter() - began)
            peaks.append(simulations.peak_memory_bytes)
            print(f"{settings}: {tokens:,} KV tokens in {seconds[-1]:.1f} s")
    share = mean(seconds[1:]) / seconds[0]
    print(f"A further point takes {share:.2f}x the first, in at most {max(peaks) / 10**9:.2f} GB.")
    sys.exit(share > MOST_SHARE or max(peaks) > MOST_BYTES)


if __name__ == "__main__":
    main()

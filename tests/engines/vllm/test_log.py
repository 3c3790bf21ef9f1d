import pytest

from profiler.core.figures import Phase
from profiler.engines.vllm.log import VllmLogParser

GIB = 2**30
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def read(lines, tp=1):
    reader = VllmLogParser()
    for line in lines:
        reader.feed(line)
    return reader.readings(tp)


def in_gib(figures):
    return {k: round(v / GIB, 2) for k, v in figures.known().items() if k.endswith("_bytes")}


def test_engine_v0():
    heard = read(
        [
            "INFO 01-01 00:00:00 model_runner.py:1] Loading model weights took 10.0000 GB",
            "total_gpu_memory (20.00GiB) x gpu_memory_utilization (0.90) = 18.00GiB",
            "model weights take 10.00GiB; non_torch_memory takes 0.50GiB; PyTorch activation peak "
            "memory takes 1.50GiB; the rest of the memory reserved for KV Cache is 6.00GiB.",
            "# GPU blocks: 3072, # CPU blocks: 2048",
        ]
    )
    assert in_gib(heard.ranks[0]) == {
        "weights_bytes": 10,
        "non_torch_bytes": 0.5,
        "activation_bytes": 1.5,
        "kv_cache_bytes": 6,
        "budget_bytes": 18,
    }
    assert heard.shared == {"kv_cache_blocks": 3072}


CONSUMED_ERA = [
    "Model loading took 10.0 GiB memory and 3 seconds",
    "Graph capturing finished in 1 secs, took 0.10 GiB",
    "Available KV cache memory: 6.0 GiB",
    "CUDA graph memory profiling is enabled (default since v0.21.0).",
    "Graph capturing finished in 9 secs, took 0.30 GiB",
    "CUDA graph pool memory: 0.3 GiB (actual), 0.4 GiB (estimated), difference: 0.1 GiB",
    "Actual usage is 10.5 GiB for consumed memory (weights + non-torch), 1.5 GiB for peak "
    "activation, and 0.3 GiB for CUDAGraph memory.",
]


def test_the_graph_estimate_is_taken_out_of_the_activation_only_where_it_was_added():
    applied = in_gib(read(CONSUMED_ERA).ranks[0])
    assert (applied["activation_bytes"], applied["non_torch_bytes"]) == (1.1, 0.5)
    not_applied = [line.replace("is enabled", "is disabled") for line in CONSUMED_ERA]
    assert in_gib(read(not_applied).ranks[0])["activation_bytes"] == 1.5


def test_a_trial_capture_is_not_the_graphs_cost():
    assert read(CONSUMED_ERA[:3]).ranks[0].cuda_graph_bytes is None
    assert in_gib(read(CONSUMED_ERA).ranks[0])["cuda_graph_bytes"] == 0.3


def test_final_figures_replace_provisional_ones():
    heard = read(
        [
            *CONSUMED_ERA,
            "Memory after warmup: 7.0 GiB free, 0.01 GiB committed to the KV cache, 0.8 GiB kept "
            "for transient activations (0.8 GiB allocated at peak",
            "Extended KV cache to 700 blocks (5.47 GiB).",
        ]
    )
    sizes = in_gib(heard.ranks[0])
    assert (sizes["kv_cache_bytes"], sizes["activation_bytes"]) == (5.47, 0.8)
    assert heard.shared["kv_cache_blocks"] == 700


def test_ranks_are_told_apart_by_their_prefix():
    heard = read(
        [
            "\x1b[1;36m(Worker_PP1_TP0 pid=7)\x1b[0;0m Available KV cache memory: -1.25 GiB",
            "(Worker pid=6) (Worker_PP0_TP1 pid=6) Available KV cache memory: 3.0 GiB",
        ],
        tp=2,
    )
    assert {each.rank: each.kv_cache_bytes / GIB for each in heard.ranks} == {1: 3, 2: -1.25}


def test_the_weights_line_of_a_cpu_is_not_taken_for_the_weights():
    lines = ["config: device_config=cpu, seed=0", "Model loading took 0.55 GiB memory"]
    assert read(lines).ranks[0].weights_bytes is None


def test_a_cold_start_stays_cold_when_it_loads_what_it_compiled():
    assert read(["Compiling a graph for shape 1", "Directly load it"]).compile_cache == "cold"
    assert read(["Directly load AOT compilation from path"]).compile_cache == "warm"


def test_a_progress_bar_in_the_profile_run_does_not_begin_the_capture():
    reader = VllmLogParser()
    phases = []
    for line in (
        CONSUMED_ERA[0],
        "Capturing CUDA graphs",
        CONSUMED_ERA[2],
        "Capturing CUDA graphs",
    ):
        reader.feed(line)
        phases.append(reader.phase)
    assert phases == [Phase.PROFILE, Phase.PROFILE, Phase.KV_ALLOCATION, Phase.GRAPH_CAPTURE]


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("ValueError: No available memory for the cache blocks. Try", "no_memory_for_cache"),
        ("ValueError: (1/8 GiB) on startup is less than desired", "insufficient_free_memory"),
        ("vllm: error: unrecognized arguments: --nope", "invalid_settings"),
        (
            "  Value error, heads (9) must be divisible by tensor parallel size (2)",
            "invalid_settings",
        ),
        (f"(Worker pid=1) ERROR 01-01 00:00:00 [a.py:1] {OUT_OF_MEMORY}", "error"),
        ("OSError: no such model", "error"),
    ],
)
def test_the_first_cause_names_the_failure(line, outcome):
    failure = read([line, "RuntimeError: Engine failed. See root cause above."]).failure
    assert failure.outcome == outcome
    assert line.endswith(failure.message)


@pytest.mark.parametrize(
    "lines",
    [
        [f"WARNING 01-01 00:00:00 [tuner.py:1] skipping a tactic: {OUT_OF_MEMORY}"],
        ['    raise ValueError("No available memory for the cache blocks.")'],
        ["ModuleNotFoundError: No module named 'torchcodec'", "Starting to load model"],
        [OUT_OF_MEMORY, "INFO:     Application startup complete."],
    ],
)
def test_what_the_engine_got_over_is_no_failure(lines):
    assert read(lines).failure is None

import json

import pytest

PLAIN = "model: org/model\nsweep:\n  max_model_len: [1024, 4096]  # 2 × 1\n"
AS_JSON = {"model": "org/model", "sweep": {"max_model_len": [1024, 4096]}}


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\t\n\t\n").encode(),
        PLAIN.replace(": ", ":\t").replace("  #", "\t#").encode(),
        f"---\n{PLAIN}---\n".encode(),
        PLAIN.replace("max_model_len", "Max-Model-Len").encode(),
        PLAIN.replace("[1024, 4096]", '[1K, "4,096"]').encode(),
        json.dumps(AS_JSON, separators=(",", ":")).encode(),
        json.dumps(AS_JSON | {"$schema": "s.json", "description": "🙂"}, indent="\t").encode(),
    ],
)
def test_the_same_scenario_saved_another_way(load, content):
    assert load(content).runs == load(PLAIN.encode()).runs


def test_values_as_people_type_them(load):
    (run,) = load("""
        engine: {name: VLLM, version: 0.20}
        settings:
          gpu-memory-utilization: 90%
          kv-cache-memory: 1GiB
          cudagraph-mode: full-and-piecewise
          enable-prefix-caching: No
          quantization: None
          revision: 0123e4
        workload: {prompt-tokens: 1K}
        compile-cache: Cold
    """).runs
    assert run.settings.given() == {
        "gpu_memory_utilization": 0.9,
        "kv_cache_memory_bytes": 2**30,
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "enable_prefix_caching": False,
        "revision": "0123e4",
    }
    assert run.engine.version == "0.20.0"
    assert run.workload.prompt_tokens == (1024,)
    assert run.compile_cache == "cold"


def test_none_is_a_graph_mode_and_null_is_the_default(load):
    runs = load("sweep: {cudagraph_mode: [None, null]}").runs
    assert [run.settings.cudagraph_mode for run in runs] == ["NONE", None]


def test_a_small_k_is_noted_once_and_only_for_counts(load):
    scenario = load("""
        sweep: {max_model_len: [32k, 32K], max_num_batched_tokens: 32k}
        timeouts: {startup: 10m}
    """)
    assert [run.settings.max_model_len for run in scenario.runs] == [32_000, 32_768]
    assert scenario.notes == (
        "s.yaml:2: 32k is 32,000, as in `vllm serve`. For 32,768, write 32K.",
    )


def test_a_comma_that_could_separate_two_values_is_noted(load):
    (note,) = load("sweep:\n  batch_size: 64,128").notes
    assert "64,128 is read as one number" in note


def test_notes_are_capped(load):
    notes = load(f"sweep: {{max_model_len: [{', '.join(f'{n}k' for n in range(1, 26))}]}}").notes
    assert (len(notes), notes[-1]) == (21, "s.yaml: 5 more not shown.")


def test_merged_keys_give_way_to_nearer_ones_in_any_spelling(load):
    (run,) = load("""
        x-far: &far {batch_size: 1, tp: 1, block_size: 16}
        x-near: &near {<<: *far, tp: 2}
        x-other: &other {tp: 4, pp: 3}
        settings:
          max_num_seqs: 8
          <<: [*near, *other]
    """).runs
    assert run.settings.given() == {
        "max_num_seqs": 8,
        "block_size": 16,
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 3,
    }


@pytest.mark.parametrize(
    "overrides",
    [
        '{Rope-Type: {a: 1, b: 1e6, c: "1"}, d: [true, null, no], e: 2024-01-01}',
        """'{"Rope-Type": {"a": 1, "b": 1e6, "c": "1"}, "d": [true, null, "no"],
             "e": "2024-01-01"}'""",
    ],
)
def test_hf_overrides_keep_their_keys_and_types(load, overrides):
    (run,) = load(f"settings: {{hf_overrides: {overrides}}}").runs
    assert json.dumps(run.settings.hf_overrides) == json.dumps(
        {"Rope-Type": {"a": 1, "b": 1e6, "c": "1"}, "d": [True, None, "no"], "e": "2024-01-01"}
    )

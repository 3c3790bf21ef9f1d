"""A crash is read for what it is: its stage, whose memory ran out, and how many starts it has."""

import pytest

from tests.support.logs import OUT_OF_MEMORY, vllm_line, vllm_log, vllm_opening

CONFIG = "V1 LLM engine (v0.12.0) with config: model='Qwen/Qwen3-8B', max_seq_len=8192, a=1"


def traceback(*functions, file="worker.py"):
    frames = (f'  File "/site-packages/vllm/{file}", line 1, in {name}' for name in functions)
    return ["Traceback (most recent call last):", *frames, OUT_OF_MEMORY]


def bare(lines):
    return [line.rpartition("] ")[2] for line in lines]


@pytest.mark.parametrize("form", [list, bare])
def test_the_crash_dump_is_no_second_start(read, form):
    dump = [vllm_line(f"Dumping input data for {CONFIG}", "ERROR"), OUT_OF_MEMORY]
    (record,) = read(form([*vllm_log(), *dump]))
    assert (record.outcome, record.observed.kv_cache_tokens) == ("oom_serving", 24_576)


@pytest.mark.parametrize(
    ("functions", "outcome"),
    [
        (("run_busy_loop", "_process_engine_step"), "oom_serving"),
        (("worker_busy_loop", "execute_model"), "oom_serving"),
        (("create_weights",), "oom_load"),
        (("profile_run", "execute_model"), "oom_profile"),
        (("profile_cudagraph_memory", "_capture_cudagraphs"), "oom_profile"),
        (("initialize_kv_cache",), "oom_warmup"),
        (("compile_or_warm_up_model", "capture_model"), "oom_graph_capture"),
        (("compile_or_warm_up_model", "sample_tokens"), "oom_warmup"),
        (("warmup_kernels", "execute_model"), "oom_warmup"),
        (("capture_model", "profile_adaptive_verification"), "oom_graph_capture"),
    ],
)
def test_the_frames_of_a_bare_traceback_name_its_stage(read, functions, outcome):
    assert [record.outcome for record in read(traceback(*functions))] == [outcome]


def test_an_excerpt_that_jumps_from_loading_to_serving(read):
    lines = [*vllm_log()[:4], "...", *traceback("run_busy_loop", "execute_model")]
    assert [record.outcome for record in read(lines)] == ["oom_serving"]


def test_with_no_evidence_of_the_stage_no_setting_is_advised(read):
    (record,) = read(traceback("forward"), gpu="a10g", model="Qwen/Qwen3-8B")
    diagnosis = record.diagnosis
    assert (record.outcome, record.failure.stage_is_unknown, diagnosis.stage) == (
        "error",
        True,
        None,
    )
    assert diagnosis.summary.startswith("GPU memory ran out, and the stage is unknown.")
    assert [each.text[:20] for each in diagnosis.remedies] == ["Import the whole log"]


RAY = "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."
NINJA = "RuntimeError: Ninja build failed. Ninja output:"


@pytest.mark.parametrize(
    ("before", "ending", "cause"),
    [
        (vllm_log(), [RAY], "host_memory"),
        (vllm_opening(), [RAY], "host_memory"),
        (
            vllm_opening(),
            ["RuntimeError: DefaultCPUAllocator: can't allocate memory"],
            "host_memory",
        ),
        (vllm_opening(), ["OSError: [Errno 12] Cannot allocate memory"], "host_memory"),
        (vllm_log(), ["slurmstepd: error: Detected 1 oom_kill event in StepId=1"], "host_memory"),
        (vllm_opening(), [NINJA, "FAILED: [code=137] kernel.o", "Killed"], "compiler_killed"),
        (vllm_opening(), [NINJA, "Killed"], "compiler_killed"),
        (vllm_opening(), ["vllm-1 exited with code 137"], "process_killed"),
        (vllm_opening(), ["      Exit Code:    137"], "process_killed"),
        (vllm_opening(), ["RuntimeError: Failed core proc(s): {'Core': -9}"], "process_killed"),
        (vllm_log(), ["Worker proc W-0 died unexpectedly (exit code: -9)"], "process_killed"),
        (vllm_opening(), ["MemoryError"], "host_memory"),
        (vllm_log(), ["ray.exceptions.OutOfMemoryError: ", "Task was killed"], "host_memory"),
    ],
)
def test_a_lack_of_host_memory_is_no_failure_of_the_gpu(read, before, ending, cause):
    (record,) = read([*before, *ending], gpu="a10g")
    assert (record.outcome, record.failure.cause) == ("error", cause)
    assert "host" in record.diagnosis.summary
    assert not any(each.settings for each in record.diagnosis.remedies)
    assert ("MAX_JOBS" in record.diagnosis.remedies[0].env) == (cause == "compiler_killed")


@pytest.mark.parametrize(
    "line",
    [
        "vllm-1 exited with code 137",
        '"OOMKilled": false,',
        'INFO:     1.2.3.4:5 - "GET /?q=OOMKilled HTTP/1.1" 404',
        "ValueError: too long: 'why was my pod OOMKilled?'",
        "a:1:1 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
    ],
)
def test_a_server_that_was_stopped_or_only_mentions_memory_has_not_failed(read, line):
    assert [record.outcome for record in read([*vllm_log(), line])] == ["ok"]


@pytest.mark.parametrize("form", [list, bare])
@pytest.mark.parametrize("ending", [[], traceback("run_busy_loop")])
def test_doubled_lines_are_one_start(read, form, ending):
    lines = form([*vllm_log(), *ending])
    (plain,), (doubled,) = read(lines), read([each for line in lines for each in (line, line)])
    assert (doubled.outcome, doubled.observed) == (plain.outcome, plain.observed)


def test_a_log_that_was_pasted_twice_is_one_start_only_if_its_times_show_it(read):
    assert (len(read(vllm_log() * 2)), len(read(bare(vllm_log()) * 2))) == (1, 2)


def test_an_engine_that_failed_to_start_was_not_serving(read):
    (record,) = read(["EngineCore failed to start.", *traceback("execute_model")])
    assert record.failure.stage_is_unknown


@pytest.mark.parametrize(
    "lines",
    [
        [*vllm_opening(), vllm_line("Loading drafter model..."), *traceback("profile_run")],
        [*vllm_log(), *traceback("_process_image_input")[:-1], *traceback("run_busy_loop")],
    ],
)
def test_a_part_that_ran_earlier_is_not_blamed(read, lines):
    assert [record.failure.cause for record in read(lines)] == [None]


def test_a_second_server_is_seen_from_inside_a_container(read):
    listed = (
        " Process 12 has 15.00 GiB memory in use. Process 13 has 6.73 GiB memory in use. Of the "
        "allocated memory 6.20 GiB is allocated by PyTorch"
    )
    (record,) = read([*vllm_opening(), OUT_OF_MEMORY + listed])
    assert record.diagnosis.remedies[0].text.startswith("Free the 15.00 GiB in other use.")


def test_a_restart_after_a_crash_with_no_timestamps(read):
    records = read(bare([*vllm_log(), OUT_OF_MEMORY, *vllm_log()]))
    assert [each.outcome for each in records] == ["oom_serving", "ok"]


def test_a_line_that_only_gives_context_is_no_part_of_the_id(read):
    lines = vllm_log()
    with_drafter = [*lines[:3], vllm_line("Loading drafter model..."), *lines[3:]]
    assert read(with_drafter)[0].id == read(lines)[0].id

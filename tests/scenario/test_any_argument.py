"""Any argument as a setting, and the axes that are not settings."""

import pytest

from profiler.engines.registry import get_engine
from profiler.scenario.keys import why_not_a_key

SECRET = "s3cret-value-123"


def settings_of(scenario):
    return [run.settings.given() for run in scenario.runs]


def loads_of(scenario):
    return [[each.summary for each in run.workloads] for run in scenario.runs]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Enable-LoRA: yes", {"enable_lora": True}),
        ("max_num_scheduled_tokens: 2K", {"max_num_scheduled_tokens": 2048}),
        ("cpu_offload_gb: 4.0", {"cpu_offload_gb": 4}),
        ("tokenizer_revision: 0.10", {"tokenizer_revision": "0.10"}),
        ("lora_target_modules: q_proj", {"lora_target_modules": ["q_proj"]}),
        ("performance_mode: Throughput", {"performance_mode": "throughput"}),
        ("hf_token: true", {"hf_token": True}),
        ("swap_space: 4", {"swap_space": 4}),
        ("seed: None", {}),
        ("tokenizer_mode: my_plugin", {"tokenizer_mode": "my_plugin"}),
        (
            "speculative_config: '{\"num-speculative-tokens\": 3}'",
            {"speculative_config": {"num_speculative_tokens": 3}},
        ),
        ("limit_mm_per_prompt.Image: 0", {"limit_mm_per_prompt": {"Image": 0}}),
        ("hf_overrides.rope.factor: 4.0", {"hf_overrides": {"rope": {"factor": 4.0}}}),
        ("compilation_config.cudagraph_mode: full", {"cudagraph_mode": "FULL"}),
        (
            "compilation_config: {cudagraph_capture_sizes: [2, 1], mode: 3}",
            {"cudagraph_capture_sizes": [1, 2], "compilation_config": {"mode": 3}},
        ),
    ],
)
def test_an_argument_as_people_write_it(load, written, meant):
    assert settings_of(load(f"settings:\n  {written}")) == [meant]


def test_a_point_goes_on_top_of_what_is_shared_and_a_key_on_top_of_its_object(load):
    scenario = load("""
        settings:
          speculative_config.prompt_lookup_max: 4
          speculative_config: {method: ngram, num_speculative_tokens: 1, prompt_lookup_max: 2}
        include:
          - {}
          - speculative_config.num_speculative_tokens: 2
          - speculative_config.prompt_lookup_max: null
          - speculative_config: {method: mtp, prompt_lookup_max: 8}
    """)
    assert [each["speculative_config"] for each in settings_of(scenario)] == [
        {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 4},
        {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 4},
        {"method": "ngram", "num_speculative_tokens": 1},
        {"method": "mtp", "prompt_lookup_max": 8},
    ]


def test_a_drafter_that_is_off_takes_no_keys(load):
    scenario = load("""
        sweep:
          speculative_config: [null, {method: ngram}, {method: mtp}]
          speculative_config.num_speculative_tokens: [1, 3]
        exclude: {speculative_config.method: mtp, speculative_config.num_speculative_tokens: 3}
    """)
    drafters = [each.get("speculative_config") for each in settings_of(scenario)]
    assert [each and tuple(each.values()) for each in drafters] == [
        *(None, ("ngram", 1), ("ngram", 3), ("mtp", 1))
    ]
    assert "has no effect with speculative_config null" in scenario.notes[0]


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("settings:\n  max_lora_rnak: 8", 3, "Did you mean 'max_lora_rank'?"),
        ("settings:\n  max_len: 8", 3, "Did you mean 'max_model_len'?"),
        ("settings:\n  optimization_level: 7", 3, "Choose from: 0, 1, 2, 3"),
        ("sweep:\n  speculative_confg.method: [ngram]", 3, "Did you mean 'speculative_config'?"),
        ("sweep:\n  speculative_config.methd: [ngram]", 3, "mean 'speculative_config.method'?"),
        (
            "sweep:\n  speculative_config:\n  - null\n  - method: ngram\n    num_spec_tokens: 3",
            6,
            "Did you mean 'speculative_config.num_speculative_tokens'?",
        ),
        (
            "settings:\n  compilation_config:\n    pass_config:\n      fuse_norm_qant: true",
            5,
            "Did you mean 'compilation_config.pass_config.fuse_norm_quant'?",
        ),
        ("settings:\n  speculative_config:\n    method: ngarm", 4, "Did you mean 'ngram'?"),
        ("sweep:\n  max_lora_rank:\n  - 8\n  - 48", 5, "Choose from: 1, 8, 16"),
        ("settings:\n  enable_lora: maybe", 3, "settings.enable_lora: expected true or false"),
        ("settings:\n  seed: [1, 2]", 3, "settings.seed: expected a whole number"),
        ("settings:\n  seed.x: 1", 3, "seed has no keys"),
        ("settings:\n  speculative_config: ngram", 3, "expected a mapping"),
        ("settings:\n  speculative_config: '{method: x'", 3, "not valid JSON"),
        ("settings:\n  port: 8000", 3, "kvscope serves plain HTTP"),
        ("enable_lora: true", 2, "It belongs under `settings` or `sweep`"),
        ("settings:\n  seed: 1\nextra_args: --seed 2", 3, "as a setting and in extra_args"),
        ("sweep:\n  ep: [true]\nextra_args: --disable-expert-parallel", 3, "and in extra_args"),
        ("settings:\n  speculative_config.method: mtp\nextra_args: -sc.model x", 3, "extra_args"),
        (
            "settings:\n  cudagraph_mode: FULL\n  compilation_config: {cudagraph_mode: NONE}",
            3,
            "cudagraph_mode is given twice",
        ),
        ("settings:\n  env.A: 1", 3, "belongs under `env`"),
        ("sweep:\n  env: [{A: 1}]", 3, "as in `env.NAME`"),
        ("sweep:\n  env.A: [[1]]", 3, "expected one value"),
        ("sweep:\n  extra_args: [--seed 1, --port 1]", 3, "--port is not allowed"),
        ("sweep:\n  install: [missing.whl]", 3, "does not exist"),
        ("engine: transformers\nsweep:\n  image: [a:b]", 4, "run in a container"),
        ("workload: {}\nworkloads: [{}]", 2, "move it into the list"),
        ("workloads:\n- {}\n- {concurency: 2}", 4, "Did you mean 'concurrency'?"),
        ("workloads:\n- {command: x, concurrency: 2}", 3, "either a `command` or"),
        ("workloads:\n- command: [x, {url}]", 3, "a placeholder needs quotes"),
        ("workloads:\n- command: ''", 3, "it is empty"),
        ("workload:\n  command: []", 3, "it is empty"),
        ("workloads:\n- command: x 'y {url}", 3, "no closing quotation"),
        ("workloads:\n- command: x {url} >out", 3, "no shell runs it, so `>` would"),
        ("workloads:\n- command: x {url} && y", 3, "`&&`"),
        ("workloads:\n- command: A=1 x {url}", 3, "`A=`"),
        ("workloads:\n- command: x {url} --data ~/d", 3, "`~`"),
        ("workloads:\n- command: x {url} --data $HOME", 3, "no shell runs it"),
        ("workload: {command: 'x {url}'}\nsweep: {concurrency: [1, 2]}", 3, "no effect on a"),
        ("sweep:\n  command: [x, y]", 3, "under `workloads`"),
        ("sweep:\n  workload.concurrency: [1, 2]", 3, "The load's axes are concurrency"),
        ("workload: [{}, {}]", 2, "List several under `workloads`"),
        ("workload: {concurrency: [1, 2]}", 2, "List several under `sweep`"),
        ("workloads:\n- {}\n- {shared_prefix_tokens: 1K}", 4, "must be below prompt_tokens"),
        ("sweep:\n  shared_prefix_tokens: [0, 1K]", 3, "must be below prompt_tokens"),
        ("sweep:\n  concurrency: [20000]", 3, "10000"),
        ("sweep:\n  max_model_len: 1K\n  prompt_tokens: [8, 2K]", 3, "prompt_tokens: [2048]"),
        ("find: {up_to: 1K}\nworkloads: [{}, {prompt_tokens: 2K}]", 2, "2,064 tokens"),
    ],
)
def test_a_fault_gets_its_line_and_advice(refusal, text, line, advice):
    message = refusal(text)
    assert message.startswith(f"s.yaml:{line}: ")
    assert advice in message
    assert "\n" not in message


@pytest.mark.parametrize("build", ["engine: {version: 0.11}", "sweep: {install: [vllm>0.35]}"])
def test_another_build_may_have_other_choices(load, build):
    assert settings_of(load(f"{build}\nsettings: {{max_lora_rank: 48}}")) == [{"max_lora_rank": 48}]


def test_a_flat_list_on_an_axis_of_lists_gets_a_note(load):
    scenario = load("sweep: {lora_target_modules: [q_proj, v_proj]}")
    assert (len(scenario.runs), "write [[a, b]]" in scenario.notes[0]) == (2, True)


def test_only_the_arguments_that_kvscope_sets_are_refused():
    refused = {name for name in get_engine("vllm").arguments.names if why_not_a_key(name, "vllm")}
    assert {name for name in refused if not name.startswith("ssl_")} == {
        *("host", "port", "uds", "grpc", "config", "served_model_name", "worker_extension_cls"),
        "cuda_graph_sizes",  # the former name of cudagraph_capture_sizes
    }


def test_a_flag_that_became_a_setting_stays_an_extra_arg(load):
    (run,) = load("extra_args: --enable-lora --enable-expert-parallel -dcp 2").runs
    assert (run.settings.given(), len(run.extra_args)) == ({}, 4)


def test_variables_and_flags_as_axes(load):
    scenario = load("""
        env: {Mode: shared, KEPT: 1}
        extra_args: --seed 9
        sweep:
          env.Mode: [0.10, null]
          extra_args: [null, --seed 1, [--seed, 2]]
        exclude: [{env.Mode: null, extra_args: [--seed, 1]}, {env.KEPT: 1, extra_args: --seed 2}]
        include: {env.NEW: ""}
    """)
    assert [(run.env, run.extra_args) for run in scenario.runs] == [
        ({"Mode": "0.10", "KEPT": "1"}, ()),
        ({"Mode": "0.10", "KEPT": "1"}, ("--seed", "1")),
        ({"KEPT": "1"}, ()),
        ({"Mode": "shared", "KEPT": "1", "NEW": ""}, ("--seed", "9")),
    ]


def test_a_points_own_build_replaces_the_shared_one(load, tmp_path):
    (tmp_path / "own.whl").touch()
    scenario = load("""
        engine: {version: 0.34, runtime: docker}
        include: [{}, {install: own.whl}, {image: "a/b:v{version}"}]
    """)
    engines = [run.engine for run in scenario.runs]
    assert [(each.version, each.install, each.image, each.runtime) for each in engines] == [
        ("0.34.0", None, None, None),
        (None, str(tmp_path.resolve() / "own.whl"), None, None),
        ("0.34.0", None, "a/b:v{version}", "docker"),
    ]


@pytest.mark.parametrize(
    "rule",
    [
        f"api_key: {SECRET}",
        f"env.HF_TOKEN: {SECRET}",
        f"extra_args: --api-key {SECRET}",
        f"install: 'git+https://me:{SECRET}@example.com/vllm'",
        f"additional_config: {{password: {SECRET}}}",
    ],
)
def test_a_note_shows_no_secret(load, rule):
    (note,) = load(f"exclude: {{{rule}}}").notes
    assert "matches no point" in note
    assert SECRET not in note


@pytest.mark.parametrize("point", ["env.HF_TOKEN=%s", "api_key=%s", "kv_events_config: {key=%s}"])
def test_a_fault_shows_no_secret(refusal, point):
    assert SECRET not in refusal(f"include: [{{{point % SECRET}}}]")


def test_points_that_differ_only_in_their_load_share_a_start(load):
    scenario = load("""
        sweep:
          concurrency: [8, 2]
          max_model_len: [1K, 4K]
        workloads:
          - {prompt_tokens: 100, output_tokens: [1, 2]}
          - command: bench {url}
          - {prompt_tokens: 2K}
        exclude: {max_model_len: 1K, prompt_tokens: 2K}
    """)
    first = ["8×(100+1,2)", "2×(100+1,2)", "bench {url}"]
    assert loads_of(scenario) == [first, [*first, "8×(2048+16)", "2×(2048+16)"]]
    assert scenario.notes == ()


def test_an_axis_of_the_load_needs_no_workload(load):
    scenario = load("sweep: {prompt_tokens: [8, [1, 2]]}\ninclude: {concurrency: 1}\nrepeats: 2")
    assert loads_of(scenario) == [["4×(8+16)", "4×(1,2+16)", "1×(256+16)"]] * 2


@pytest.mark.parametrize("shared", ["", "workload: {shared_prefix_tokens: 8}"])
def test_null_on_an_axis_of_the_load_is_the_default(load, shared):
    scenario = load(f"sweep: {{shared_prefix_tokens: [null, 64]}}\n{shared}")
    assert loads_of(scenario) == [["4×(256+16)", "4×(256+16, 64 shared)"]]


@pytest.mark.parametrize("style", ["|", ">", ""])
def test_a_command_may_be_pasted_with_its_backslashes(load, style):
    scenario = load(f"""
        workload:
          command: {style}
            bench --url {{url}} \\
            --only 'a|b' \\
            --run "x > $y"
    """)
    (workload,) = scenario.runs[0].workloads
    assert workload.command == ("bench", "--url", "{url}", "--only", "a|b", "--run", "x > $y")
    assert scenario.notes == ()


def test_a_command_that_cannot_reach_the_server_gets_a_note(load):
    typo, address = load("workload: {command: 'bench {base_url} {model}'}").notes
    assert typo.startswith("s.yaml:2: command: {base_url} is not filled in. Choose from: host")
    assert "neither {url} nor {port}" in address


def test_a_list_of_one_workload_is_that_workload(load):
    assert load("workloads: [{concurrency: 2}]").runs == load("workload: {concurrency: 2}").runs


def test_an_engine_that_is_no_server_takes_a_start_for_each_load(load):
    scenario = load("engine: transformers\nsweep: {concurrency: [1, 2]}")
    assert loads_of(scenario) == [["1×(256+16)"], ["2×(256+16)"]]

import pytest

from profiler.scenario import load_scenario


@pytest.mark.parametrize("written", ["tiny", "./tiny/", "../{name}/tiny", "~/tiny", "tiny/a.cfg"])
def test_a_local_model_is_found_from_the_files_folder(tmp_path, monkeypatch, written):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/a.cfg").write_text("{}")
    written = written.format(name=tmp_path.name)
    (tmp_path / "s.yaml").write_text(f"model: {written}")
    (run,) = load_scenario(tmp_path / "s.yaml").runs
    assert run.model == written
    assert run.model_path == tmp_path / ("tiny/a.cfg" if written.endswith(".cfg") else "tiny")


def test_a_linked_config_stays_beside_its_weights(load, tmp_path):
    (tmp_path / "blob").write_text("{}")
    (tmp_path / "config.json").symlink_to("blob")
    assert load("", model="config.json").runs[0].model_path == tmp_path / "config.json"


@pytest.mark.parametrize("model", ["./gone", "../gone", "/gone", "~no-such-user/x", "config.json"])
def test_a_missing_model_path(refusal, model):
    assert refusal("", model=model).startswith(f"s.yaml:1: model: '{model}' does not exist")


@pytest.mark.parametrize("model", ["a b", "a/b/c", "https://example.org/a/b"])
def test_neither_a_path_nor_a_hub_id(refusal, model):
    assert "nor a Hub id" in refusal("", model=model)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ("{image: --privileged}", "expected NAME:TAG"),
        ("{image: a b}", "expected NAME:TAG"),
        ("{name: transformers, image: a}", "only vllm and tgi"),
        ("{runtime: docker}", "give the `image`"),
        ("{image: a, runtime: dokcer}", "Did you mean 'docker'"),
    ],
)
def test_a_bad_image(refusal, engine, cause):
    assert cause in refusal(f"engine: {engine}")


def test_an_image_file_starts_from_the_scenarios_folder(load, tmp_path):
    assert load("engine: {image: tgi.sif}").runs[0].engine.image == str(tmp_path / "tgi.sif")


@pytest.mark.parametrize("command", ["[my-vllm, serve, a b, 1.0]", "my-vllm serve 'a b' 1.0"])
def test_a_command_is_a_list_or_a_string(load, command):
    (run,) = load(f"engine:\n  command: {command}").runs
    assert run.engine.command == ("my-vllm", "serve", "a b", "1.0")


def test_a_relative_program_starts_from_the_file_and_its_link_is_kept(load, tmp_path):
    (tmp_path / "python").symlink_to("/usr/bin/env")
    (run,) = load("engine: {command: ./python ./serve.py}").runs
    assert run.engine.command == (str(tmp_path / "python"), "./serve.py")


@pytest.mark.parametrize(
    ("command", "cause"),
    [("[]", "is empty"), ("''", "is empty"), ("vllm 'x", "quotation"), ("A=1 vllm", "`env`")],
)
def test_a_bad_command(refusal, command, cause):
    (message,) = refusal(f"engine:\n  command: {command}").splitlines()
    assert cause in message


def test_env_stays_as_typed(load):
    (run,) = load("env: {A: 010, b-c: True, D: 1.10, E: null, F: '', G: 1_000}").runs
    assert run.env == {"A": "010", "b-c": "True", "D": "1.10", "E": "null", "F": "", "G": "1_000"}


@pytest.mark.parametrize(
    "written",
    [
        """[--seed, 01, -cc, '{"mode": 0}']""",
        """['--seed 01', '-cc {"mode": 0}']""",
        """|\n  --seed 01 \\\n  -cc '{"mode": 0}'\n""",
        """>\n  --seed 01 \\\n  -cc '{"mode": 0}'\n""",
    ],
)
def test_extra_args_in_each_form(load, written):
    (run,) = load(f"extra_args: {written}").runs
    assert run.extra_args == ("--seed", "01", "-cc", '{"mode": 0}')


@pytest.mark.parametrize(
    "flag",
    [
        "--compilation-config",
        "-cc.mode",
        "--quantization-config",
        "--model-impl",
        "--config-format",
    ],
)
def test_flags_that_only_resemble_ours_pass(load, flag):
    assert load(f"extra_args: {flag} x").runs[0].extra_args == (flag, "x")


@pytest.mark.parametrize(
    "flag",
    [
        *("--host", "--port", "--uds", "--model", "--config", "--ssl-keyfile"),
        *("--worker-extension-cls", "--served_model_name"),
    ],
)
def test_flags_that_kvscope_owns(refusal, flag):
    assert refusal(f"extra_args: {flag}=x").startswith(f"s.yaml:2: extra_args: {flag} is not allow")


@pytest.mark.parametrize(
    ("argument", "setting"),
    [
        ("--max-model-len=4096", "max_model_len"),
        ("--max_num_seqs 4", "max_num_seqs"),
        ("--no-enable-prefix-caching", "enable_prefix_caching"),
        ("--hf-overrides.vocab_size=1", "hf_overrides"),
        ("--tensor-parallel 2", "tensor_parallel_size"),
        ("-tp=2", "tensor_parallel_size"),
        ("-pp", "pipeline_parallel_size"),
        ("-q", "quantization"),
    ],
)
def test_flags_that_are_settings(refusal, argument, setting):
    message = refusal(f"extra_args:\n- --seed=1\n- {argument}")
    assert message.startswith("s.yaml:4: ")
    assert message.endswith(f"under `settings` or `sweep`, as `{setting}`.")


def test_extra_args_start_with_a_flag(refusal):
    assert "must start with a flag" in refusal("extra_args: [seed, 1]")

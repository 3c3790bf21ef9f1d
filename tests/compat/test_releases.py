"""What a release made and offered keeps working. Additions pass; removals and renames fail."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pytest

import profiler
from tests.compat import surface
from tests.compat.surface import kvscope, leaves
from tests.support.cli import Workspace, json_lines
from tests.support.pages import PageServer, vllm_metrics, vllm_pages

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/options.json"))
QUICK_CALLS = ("estimate", "run", "submit", "status")


def snapshot(release, name):
    return json.loads((release / f"{name}.json").read_text())


def cases(name, part=None, is_slow=lambda _: False):
    """Run a test for each entry of that snapshot, in each release."""
    return pytest.mark.parametrize(
        ("release", "key", "released"),
        [
            pytest.param(
                release,
                key,
                value,
                id=f"{release.name}-{key}",
                marks=[pytest.mark.slow] * is_slow(key),
            )
            for release in RELEASES
            for whole in [snapshot(release, name)]
            for key, value in (whole[part] if part else whole).items()
        ],
    )


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def copy(release, tmp_path):
    """The test works in a copy of the release's folder."""
    with surface.working_in(shutil.copytree(release, tmp_path / "copy")) as folder:
        yield folder


def stored_records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.rglob("record.json"))]


def printed(*args):
    done = kvscope(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json_lines(done)


def assert_kept(stored, now, names=None):
    """Each of the `stored` records is among those of `now`, with every value that it had."""
    assert stored
    by_id = {record["id"]: dict(leaves(record)) for record in now}
    assert {record["id"] for record in stored} <= set(by_id)
    for record in stored:
        values = dict(leaves({name: record[name] for name in names or record}))
        values.pop(".schema_version", None)
        found = by_id[record["id"]]
        changed = [path for path, value in values.items() if found.get(path, "gone") != value]
        assert not changed, [(path, values[path], found.get(path, "gone")) for path in changed[:9]]


def assert_has_fields(value, stored):
    """Whatever the JSON has, the Python object has as an attribute or a key."""
    if isinstance(stored, dict):
        for name, each in stored.items():
            assert_has_fields(
                value[name] if isinstance(value, Mapping) else getattr(value, name), each
            )


def test_the_first_release_is_here_with_every_outcome_and_origin():
    records = stored_records(Path(__file__).with_name("f51d02b"))
    assert len({record["outcome"] for record in records}) == 14
    assert {record["made_by"] for record in records} == {"run", "import", "attach"}
    assert {record["engine"] for record in records} == {"vllm", "tgi", "transformers"}


@cases("options", is_slow=lambda command: command not in ("run", "estimate"))
def test_a_command_keeps_its_options(release, key, released):
    now = surface.options_of(key)
    assert {name: now.get(name, "gone") for name in released} == released


@cases("calls", is_slow=lambda line: not line.startswith(QUICK_CALLS))
def test_a_call_keeps_its_exit_code_and_json_keys(copy, key, released):
    now = surface.answer_to(key)
    assert now["exit"] == released["exit"]
    # A plan's settings are the flags to pass, and from vLLM 0.34 this one is left at its default.
    optional = {".settings.gpu_memory_utilization"} if key.startswith("plan ") else set()
    assert set(released["keys"]) - set(now["keys"]) <= optional


@cases("ids", "cpu")
def test_run_ids_stay_the_same(copy, key, released):
    assert [run["id"] for run in printed("run", f"ids/{key}.yaml", "--dry-run")] == released


@pytest.mark.slow
@cases("ids", "gpu")
def test_run_ids_on_gpus_stay_the_same(copy, key, released):
    done = surface.with_gpus(copy).kvscope("run", f"ids/{key}.yaml", "--dry-run", "--json")
    assert [run["id"] for run in json_lines(done)] == released


def test_a_log_keeps_its_id_outcome_and_figures(copy):
    now = printed("import", "logs", "--gpu", "l4")
    assert_kept(stored_records(copy / "results/imported"), now, ("outcome", "observed"))


def test_stored_records_open_whole(copy):
    assert_kept(stored_records(copy / "results"), printed("report", "results"))


def test_a_measurement_file_and_its_exported_record_open(copy):
    stored = [json.loads((copy / "measured.jsonl").read_text())]
    assert_kept(stored, printed("report", "measured.jsonl"))
    assert_kept(stored, printed("report", "measurements.jsonl"), ("outcome", "observed"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "gpu", "tgi", "transformers", "limit", "invalid"])
def test_a_sweep_resumes_and_its_evidence_gives_the_same_figures(copy, name):
    """With a calibration, `run` builds each finished record again from its evidence."""
    stored = stored_records(copy / "results" / name)
    workspace = Workspace(copy) if name == "cpu" else surface.with_gpus(copy)
    call = f"run scenarios/{name}.yaml --out results/{name} --calibration calibration.json --json"
    now = json_lines(workspace.kvscope(*call.split()))
    kept = ("started_at", "outcome", "settings", "observed", "witnesses", "phases", "ranks")
    assert_kept(stored, now, (*kept, "workload_result"))
    assert set(surface.json_keys(stored)) - set(surface.json_keys(now)) == set()


@pytest.mark.slow
def test_stored_evidence_and_requests_calibrate_the_same_constants(copy, release):
    def fitted(calibration):
        return Counter(each["name"] for each in calibration["constants"])

    printed("calibrate", "results", "measurements.jsonl", "--out", "again.json")
    again = json.loads((copy / "again.json").read_text())
    assert fitted(again) >= fitted(snapshot(release, "calibration"))


@pytest.mark.slow
def test_attach_keeps_its_json_keys(copy):
    server = PageServer(vllm_pages(vllm_metrics(0.25, 3, 2)))
    try:
        now = printed("attach", server.url, "--duration", "1", "--gpu", "h100")
        returned = profiler.attach(server.url, duration_s=1, gpu="h100")
    finally:
        server.stop()
    (stored,) = stored_records(copy / "results/attached")
    assert set(surface.json_keys([stored])) - set(surface.json_keys(now)) == set()
    assert_has_fields(returned, stored)


@cases("python", "api")
def test_a_public_name_takes_the_calls_that_it_took(release, key, released):
    now = surface.python_api()[key]
    assert set(released.get("bases", [])) <= set(now.get("bases", []))
    old, new = released.get("parameters", []), now.get("parameters", [])
    by_position = [each for each in old if each["kind"] != "KEYWORD_ONLY" and "name" in each]
    assert new[: len(by_position)] == by_position
    assert [each for each in old if each not in new] == []
    assert [
        each for each in new if each not in old and "name" in each and "default" not in each
    ] == []


def test_the_frame_keeps_its_columns(copy, release):
    columns = profiler.load_results("results").columns
    assert set(snapshot(release, "python")["columns"]) - set(columns) == set()


def test_records_keep_their_attributes(copy):
    by_id = {record.id: record for record in profiler.load_records("results")}
    for stored in stored_records(copy / "results"):
        assert_has_fields(by_id[stored["id"]], stored)


def test_a_calibration_file_gives_a_prediction_with_the_same_fields_and_pool(copy, release):
    released = snapshot(release, "python")["prediction"]
    request = {"gpu": "h100", "engine_version": "0.19.0", "max_model_len": 8192}
    prediction = profiler.predict("Qwen/Qwen3-8B", calibration="calibration.json", **request)
    assert_has_fields(prediction, released)
    assert set(surface.keys_of(released)) <= set(surface.json_keys([prediction.to_dict()]))
    pool = pytest.approx(released["predicted"]["kv_cache_bytes"], rel=0.005)
    assert prediction.predicted.kv_cache_bytes == pool
    assert profiler.predict("Qwen/Qwen3-8B", **request).predicted.kv_cache_bytes != pool

"""Calibration on made-up measurements, for which the right constants are known."""

import json
import random

import pytest

from profiler.analysis.calibrate import calibrate
from profiler.analysis.calibrate.dataset import build_dataset
from profiler.core.calibration import Calibration, Constant, Setup
from profiler.core.errors import InputError
from profiler.engines.vllm.sizing.constants import CONSTANTS
from profiler.estimate import load_calibration, predict, read_request
from profiler.estimate.calibration_file import calibration_text
from profiler.records.measured_starts import load_measured_starts
from profiler.scenario import load_scenario
from tests.support.cli import ROOT
from tests.support.vllm_model import start_of

MIB = 2**20
TYPICAL = {
    "library_workspace_bytes": 40 * MIB,
    "flashinfer_bytes_per_logit": 12,
    "forward_factor": 1,
    "compile_embedding_factor": 1,
    "non_torch_bytes": 200 * MIB,
    "warmup_bytes": 400 * MIB,
    "context_bytes": 500 * MIB,
    "graph_bytes_per_layer": 150_000,
    "graph_fixed_bytes": 100 * MIB,
    "graph_pool_factor": 1.5,
}
# What the shipped calibration scenario would ask for, on a card that has no published run.
REQUESTS = [
    {
        "model": run.model,
        "gpu": "l4",
        "engine_version": "0.35.0",
        "compile_cache": run.compile_cache,
        "settings": run.settings.given(),
    }
    for run in load_scenario(ROOT / "scenarios" / "gpu-calibrate.yaml").runs
]


def read_sources(paths):
    return build_dataset(load_measured_starts(paths))


def planted(seed):
    generator = random.Random(seed)
    return {name: value * generator.uniform(0.8, 1.3) for name, value in TYPICAL.items()}


def measure(tmp_path, values, requests=REQUESTS, spoil=lambda rows: None):
    truth = Calibration(Constant(n, v, Setup("0.35.0"), "0.35.0", 1, 1) for n, v in values.items())
    rows = [
        {
            "request": each,
            "observed": predict(read_request(each), calibration=truth).ranks[0].known(),
        }
        for each in requests
    ]
    spoil(rows)
    (path := tmp_path / "measured.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_sources([path]).observations


def values_of(result):
    return {
        each.name: each.value for each in result.calibration.constants if each.name in CONSTANTS
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_shipped_scenario_recovers_every_planted_constant(tmp_path, seed):
    values = planted(seed)
    result = calibrate(measure(tmp_path, values), load_calibration())
    found = values_of(result)
    # The pool grows in steps of 2 MiB a layer, which hides that much of the remainder.
    assert found.pop("warmup_bytes") == pytest.approx(values.pop("warmup_bytes"), abs=72 * MIB)
    assert found == pytest.approx(values, rel=0.001)
    assert result.undetermined == ()
    tokens = result.errors["kv_cache_tokens"]
    assert tokens["after"].median < 0.005 < tokens["before"].median


def test_a_calibration_lifts_the_warning_for_its_own_set_up_only(tmp_path):
    result = calibrate(measure(tmp_path, planted(0)), load_calibration())
    (path := tmp_path / "calibration.json").write_text(calibration_text(result.calibration, {}))
    calibration = load_calibration(path)
    own, other = (
        predict(read_request(REQUESTS[0] | {"gpu": gpu}), calibration=calibration)
        for gpu in ("l4", "h100")
    )
    assert (own.is_calibrated, own.warnings, other.is_calibrated) == (True, (), False)
    old = read_request(REQUESTS[0] | {"gpu": "h100", "engine_version": "0.19.0"})
    assert predict(old, calibration=calibration).predicted == predict(old).predicted


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"engine_version": "0.35.1"}, None),
        ({"gpu": "22.16GiB"}, None),
        ({"gpu": "cpu"}, None),
        ({"engine_version": "0.29.0"}, "to 0.29.0 on L4: it was fitted on 0.35.0 on L4."),
        ({"gpu": "h100"}, "to 0.35.0 on H100 SXM: it was fitted on 0.35.0 on L4."),
        ({"engine": "tgi", "engine_version": None, "settings": {}}, "it is not for TGI"),
    ],
)
def test_a_calibration_that_does_not_apply_is_said_not_to(tmp_path, changes, warning):
    setup = start_of(read_request(REQUESTS[0])).setup._replace(total_mib=None)
    own = Calibration([Constant("non_torch_bytes", MIB, setup, setup.version, 1, 1)])
    (path := tmp_path / "calibration.json").write_text(calibration_text(own, {}))
    found = predict(read_request(REQUESTS[0] | changes), calibration=load_calibration(path))
    said = [each for each in found.warnings if each.startswith("Your calibration does not apply")]
    assert [warning in each for each in said] == [True] * bool(warning)


def test_one_odd_start_does_not_move_a_constant(tmp_path):
    def spoil(rows):
        rows[0]["observed"]["non_torch_bytes"] += 2000 * MIB

    values = planted(0)
    result = calibrate(measure(tmp_path, values, spoil=spoil), load_calibration())
    assert values_of(result)["non_torch_bytes"] == pytest.approx(
        values["non_torch_bytes"], abs=10 * MIB
    )


def test_what_one_run_cannot_determine_is_named_with_the_runs_that_would(tmp_path):
    result = calibrate(measure(tmp_path, planted(0), REQUESTS[:1]), load_calibration())
    needs = {each.name: each.needs for each in result.undetermined}
    assert "max_num_seqs" in needs["flashinfer_bytes_per_logit"]
    assert "capture sizes" in needs["graph_fixed_bytes"]
    assert "flashinfer_bytes_per_logit" not in values_of(result)
    assert "held_out" not in result.errors["kv_cache_tokens"]


def test_nothing_is_fitted_on_an_assumed_cache_state(tmp_path):
    unstated = [each | {"compile_cache": None} for each in REQUESTS]
    result = calibrate(measure(tmp_path, planted(0), unstated), load_calibration())
    assert "compile_embedding_factor" not in values_of(result)


def test_the_nearest_set_up_lends_its_constant():
    asked = start_of(read_request(REQUESTS[0] | {"engine_version": "0.12.0"})).setup

    def constant(value, **changes):
        setup = asked._replace(**changes)
        return Constant("c", value, setup, setup.version, 1, 1)

    nearest_first = [
        constant(0),
        constant(1, version="0.11.0"),
        constant(2, gpu="L40S"),
        constant(3, gpu="H100 SXM", compute_capability=9.0),
        constant(4, budget_rule="v0"),
    ]
    chosen = [
        Calibration(nearest_first[:first:-1] + nearest_first[first : first + 1]).value("c", asked)
        for first in range(5)
    ]
    assert chosen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        (json.dumps({"request": REQUESTS[0], "observed": {"kv_cache_bytes": 5.1}}), "_gib"),
        ('{"request": {}}', 'needs "request" and "observed"'),
        (json.dumps({"request": REQUESTS[0], "observed": {"wieghts_gib": 1}}), "weights_bytes"),
        (
            json.dumps({"request": REQUESTS[0], "observed": {"kv_cache_tokens": "x"}}),
            "kv_cache_tokens",
        ),
        (
            json.dumps({"request": REQUESTS[0] | {"gpu": "cpu"}, "observed": {}}),
            "nothing to calibrate",
        ),
    ],
)
def test_a_wrong_measurement_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "measured.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_sources([path])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "not a calibration"),
        ('{"kind": "kvscope calibration", "schema_version": 2}', "Upgrade"),
        ('{"kind": "kvscope calibration", "schema_version": 1, "constants": [{}]}', "damaged"),
    ],
)
def test_a_wrong_calibration_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "calibration.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load_calibration(path)


def test_one_model_does_not_make_a_set_up_calibrated(tmp_path):
    result = calibrate(measure(tmp_path, planted(0), REQUESTS[:4]), load_calibration())
    prediction = predict(
        read_request(REQUESTS[0]), calibration=result.calibration.over(load_calibration())
    )
    assert not prediction.is_calibrated
    assert "calibrated on 1 model." in prediction.warnings[0]


def test_runs_on_one_card_leave_a_calibrated_other_card_alone(tmp_path):
    older = [each | {"engine_version": "0.19.0"} for each in REQUESTS]
    result = calibrate(
        measure(tmp_path, planted(0) | {"triton_bytes_per_logit": 8}, older), load_calibration()
    )
    assert values_of(result)["triton_bytes_per_logit"] == pytest.approx(8, rel=0.01)
    other = read_request(older[0] | {"gpu": "h100"})
    mine = result.calibration.over(load_calibration())
    assert predict(other, calibration=mine).predicted == predict(other).predicted


def test_a_pool_that_no_constant_could_explain_is_left_out(tmp_path):
    def spoil(rows):
        rows[0]["observed"]["kv_cache_bytes"] //= 4

    assert len(measure(tmp_path, planted(0), spoil=spoil)) == len(REQUESTS) - 1


def test_the_figures_may_be_those_of_a_later_data_parallel_engine(tmp_path):
    def spoil(rows):
        rows[0]["observed"]["rank"] = 1

    request = REQUESTS[0] | {"settings": REQUESTS[0]["settings"] | {"data_parallel_size": 2}}
    (observation,) = measure(tmp_path, planted(0), [request], spoil)
    assert "non_torch_bytes" in observation.fitted_figures(load_calibration())

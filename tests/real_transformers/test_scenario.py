"""The shipped gpt2 scenario, with the real checkpoint."""

import pytest

from tests.support.cli import ROOT, json_lines

pytestmark = pytest.mark.slow


@pytest.mark.extended
def test_gpt2_is_as_predicted_in_every_precision_beside_the_rule(workspace):
    scenario = (ROOT / "scenarios" / "gpt2-precision.yaml").read_text()
    shorter = scenario.replace("max_model_len: 256", "max_model_len: 24")
    (workspace.path / "scenario.yaml").write_text(shorter)
    records = workspace.run()
    assert [(record["outcome"], record["warnings"]) for record in records] == [("ok", [])] * 4
    for record in records:
        for name in ("kv_cache_bytes", "weights_bytes"):
            assert record["observed"][name] == record["predicted"][name]
    assert records[0]["observed"]["kv_cache_bytes"] == 2 * 12 * 768 * 4 * 24
    assert "parameters × 1.2" in workspace.kvscope("report", "out", "--rules").stdout


def test_a_length_beyond_the_model_is_foreseen(workspace):
    workspace.scenario(engine="transformers", settings={"max_model_len": 200_000})
    done = workspace.kvscope("run", "scenario.yaml", "--out", "out", "--json")
    (record,) = json_lines(done)
    assert record["outcome"] == record["prediction"]["outcome"] == "invalid_settings"

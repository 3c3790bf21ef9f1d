"""A result is reused only for its own build, where the build is unknown until it starts."""

import shutil

import pytest

from tests.support.cli import json_lines

pytestmark = pytest.mark.slow


def count_starts(workspace):
    pids = workspace.path / "pids"
    count = len(pids.read_text().splitlines())
    pids.write_text("")
    return count


@pytest.fixture
def host(gpu_workspace):
    gpu_workspace.env |= {"STAND_IN_PIDS": "pids", "STAND_IN_VERSION": "0.19.0"}
    gpu_workspace.env["STAND_IN_START_S"] = "0"
    gpu_workspace.scenario(repeats=3)
    return gpu_workspace


def test_one_start_vouches_for_the_rest_and_an_upgrade_is_measured(host):
    host.run("--shard", "0/2")
    count_starts(host)
    before = host.run()
    assert count_starts(host) == 2  # the missing run, and a check
    assert (host.run(), count_starts(host)) == (before, 1)
    shutil.copytree(host.out, host.path / "base")

    host.env["STAND_IN_VERSION"] = "0.35.0"
    after = host.run()
    assert count_starts(host) == 3
    assert [(each["id"], each["engine_version"]) for each in after] == [
        (each["id"], "0.35.0") for each in before
    ]
    host.kvscope("compare", "base", "out", status=1)
    kept = json_lines(host.kvscope("report", "out@0.19.0", "--json"))
    assert [each["observed"] for each in kept] == [each["observed"] for each in before]
    host.assert_left_clean()


def test_other_figures_under_the_same_version_are_another_build(host):
    host.run("--shard", "0/2")  # the unfinished run's version must not vouch for the others
    host.env["STAND_IN_FAULT"] = "oom_profile"
    after = host.run()
    assert [each["outcome"] for each in after] == ["oom_profile"] * 3
    assert len(json_lines(host.kvscope("report", "out", "--json"))) == 3
    earlier = json_lines(host.kvscope("report", "out/.earlier", "--json"))
    assert [each["outcome"] for each in earlier] == ["ok"] * 2

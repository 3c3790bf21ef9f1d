"""Sweeps through a real Slurm. The GPUs and the server are stand-ins."""

import json
import time

import pytest

from tests.support import daemons
from tests.support.cli import Workspace, json_lines
from tests.support.nvml import StandInNvml
from tests.support.nvml.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]
SUBMIT = ("submit", "scenario.yaml", "--to", "slurm", "--out", "out")


@pytest.fixture(scope="module")
def slurm():
    with daemons.slurm() as env:
        yield env


@pytest.fixture
def cluster(tmp_path, slurm):
    folder = tmp_path / "a b'$(touch pwned)%j"
    folder.mkdir()
    nvml = StandInNvml.create(tmp_path, count=daemons.SLURM_GPUS)
    workspace = Workspace(folder, slurm | nvml.env | {"KVSCOPE_CACHE_DIR": str(tmp_path / "cache")})
    workspace.env["STAND_IN_PIDS"] = str(folder / "pids")
    yield workspace
    daemons.output("scancel", "--me", env=slurm)


def starts(cluster):
    path = cluster.path / "pids"
    return len(path.read_text().splitlines()) if path.exists() else 0


def status(cluster):
    (job,) = json_lines(cluster.kvscope("status", "out", "--json"))
    return {name: job[name] for name in ("waiting", "running", "done", "failed") if job[name]}


def test_a_sweep_runs_as_an_array_for_each_gpu_count_and_only_once(cluster):
    cluster.scenario(
        sweep={"tp": [1, 2], "max_num_seqs": [1, 2, 3]},
        env={"NOTE": "`touch pwned`\n; touch pwned", "HF_TOKEN": "a-scenario-secret"},
        slurm={
            "partition": "other",
            "account": "lab",
            "time": "10m",
            "cpus_per_gpu": 2,
            "memory_per_gpu": "1GiB",
            "setup": ["export VLLM_FROM_SETUP=$((6 * 7))"],
            "options": ["--comment=a b; touch pwned"],
        },
    )
    preview = json_lines(cluster.kvscope(*SUBMIT, "--dry-run", "--json"))
    assert not cluster.out.exists()
    done = cluster.kvscope(*SUBMIT, "--wait")
    assert "Tasks: 0 waiting, 0 running, 6 done, 0 failed" in done.stderr
    assert "Where the memory went" in done.stdout

    for job, drafted in zip(
        json_lines(cluster.kvscope("status", "out", "--json")), preview, strict=True
    ):
        shown = daemons.output("scontrol", "show", "job", job["id"], env=cluster.env)
        facts = ("Partition=other", "Account=lab", "TimeLimit=00:10:00", f"gpu:{job['gpus']}")
        facts += (f"CPUs/Task={2 * job['gpus']}", f"MinMemoryNode={job['gpus']}G")
        assert [fact for fact in (*facts, f"JobName={drafted['name']}") if fact not in shown] == []
    records = json_lines(cluster.kvscope("report", "out", "--json"))
    assert sorted(len(each["machine"]["devices"]) for each in records) == [1, 1, 1, 2, 2, 2]
    assert {(each["outcome"], *each["warnings"]) for each in records} == {("ok",)}
    evidence = json.loads((cluster.out / records[0]["id"] / "evidence.json").read_text())
    assert evidence["env"]["VLLM_FROM_SETUP"] == "42"
    stored = "".join(path.read_text() for path in cluster.out.rglob("*") if path.is_file())
    assert "a-scenario-secret" not in stored + json.dumps(preview)
    assert list(cluster.path.parent.rglob("pwned")) == []

    assert starts(cluster) == 6
    cluster.kvscope(*SUBMIT, "--wait")
    assert {each["id"]: each for each in cluster.run()} == {each["id"]: each for each in records}
    assert starts(cluster) == 6 + 6 + 1  # the stand-in's build is checked by each task, and by run


@pytest.mark.parametrize("ending", ["cancel", "time limit", "requeue"])
def test_a_task_that_is_ended_loses_nothing_and_resumes(cluster, ending):
    cluster.env["STAND_IN_FAULT"] = "hang_second,ignore_term"
    cluster.scenario(repeats=2, slurm={"runs_per_task": 2, "time": 10}, timeouts={"shutdown": 0.2})
    (job,) = json_lines(cluster.kvscope(*SUBMIT, "--json"))
    assert wait_until(lambda: starts(cluster) == 2)
    assert status(cluster) == {"running": 1}

    def scontrol(*args):
        return daemons.output("scontrol", *args, env=cluster.env, check=True)

    if ending == "requeue":
        scontrol("requeue", job["id"])
        assert wait_until(lambda: status(cluster) == {"waiting": 1})
        time.sleep(1.1)  # Slurm kills a job that restarts in the second in which it was stopped
        scontrol("update", f"job={job['id']}", "StartTime=now")
        cluster.kvscope("status", "out", "--wait")
    else:
        if ending == "cancel":
            cluster.kvscope("cancel", "out")
        else:
            scontrol("update", f"job={job['id']}", "EndTime=now+2")
        assert "0-0.log" in cluster.kvscope("status", "out", "--wait", status=3).stderr
        state = {"cancel": "CANCELLED", "time limit": "TIMEOUT"}[ending]
        assert f"JobState={state}" in scontrol("show", "job", job["id"])
        cluster.assert_left_clean()
        assert len(list(cluster.out.glob("*/record.json"))) == 1
        cluster.kvscope(*SUBMIT, "--wait")
    assert (status(cluster), starts(cluster)) == ({"done": 1}, 4)  # one checks the build
    cluster.assert_left_clean()


def test_a_set_up_line_that_fails_stops_the_task_and_is_pointed_to(cluster):
    cluster.scenario(slurm={"setup": "no-such-command"})
    assert "0-0.log" in cluster.kvscope(*SUBMIT, "--wait", status=3).stderr
    assert starts(cluster) == 0


def test_slurms_refusal_is_passed_on(cluster):
    cluster.scenario(slurm={"partition": "nowhere"})
    assert "invalid partition" in cluster.kvscope(*SUBMIT, status=3).stderr

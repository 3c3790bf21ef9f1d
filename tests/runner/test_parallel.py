"""Several runs at once, on stand-in GPUs."""

import json
import shutil
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

import pytest

from tests.support.cli import Workspace, json_lines
from tests.support.nvml import StandInNvml

pytestmark = pytest.mark.slow
SLOW_START = {"STAND_IN_START_S": "1.5"}


@pytest.fixture
def host(tmp_path):
    nvml = StandInNvml.create(tmp_path, count=4)
    return Workspace(tmp_path, nvml.env | {"KVSCOPE_CACHE_DIR": str(tmp_path / "cache")}), nvml


def cards(record):
    return [device["id"] for device in record["sampling"]["devices"]]


def span(record):
    start = datetime.fromisoformat(record["started_at"]).timestamp()
    return start, start + record["duration_s"]


def most_at_once(records):
    spans = list(map(span, records))
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


def assert_no_card_was_shared(records):
    by_card = defaultdict(list)
    for record in records:
        assert (record["outcome"], record["warnings"]) == ("ok", [])
        for card in cards(record):
            by_card[card].append(span(record))
    for spans in by_card.values():
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(sorted(spans)))


def test_runs_are_packed_by_their_need_each_with_its_own_port_and_cache(host):
    workspace, nvml = host
    workspace.scenario(sweep={"tp": [1, 2], "max_num_seqs": [1, 2, 3, 4]}, env=SLOW_START)
    records = workspace.run("--gpus", "0,1,2,3")
    assert [len(cards(record)) for record in records] == [1] * 4 + [2] * 4
    assert_no_card_was_shared(records)
    assert most_at_once(records[4:]) == 2
    uuids = [device.uuid for device in nvml.devices]
    assert {tuple(cards(record)) for record in records[4:]} == {(*uuids[:2],), (*uuids[2:],)}
    paths = (workspace.out / record["id"] / "evidence.json" for record in records)
    evidence = [json.loads(path.read_text()) for path in paths]
    assert len({each["command"][-1] for each in evidence}) == 8
    caches = {cards(each)[0]: each["env"].get("VLLM_CACHE_ROOT") for each in evidence}
    assert len(set(caches.values())) == 4


@pytest.mark.parametrize("kind", ["indices", "uuids", "mig"])
def test_only_what_the_scheduler_gave_is_used(host, kind):
    workspace, nvml = host
    given = nvml.split_into_mig(0, 3)[1:] if kind == "mig" else [nvml.devices[3], nvml.devices[1]]
    uuids = [device.uuid for device in given]
    workspace.env["CUDA_VISIBLE_DEVICES"] = "3,1" if kind == "indices" else ",".join(uuids)
    workspace.scenario(repeats=2, env=SLOW_START)
    records = workspace.run()
    assert [cards(record) for record in records] == [[uuid] for uuid in uuids]
    assert_no_card_was_shared(records)


def test_a_busy_card_is_passed_over_and_jobs_caps_the_rest(host):
    workspace, nvml = host
    nvml.devices[0].allocate(2**30)
    workspace.scenario(repeats=4, env=SLOW_START)
    records = workspace.run("--jobs", "2")
    assert_no_card_was_shared(records)
    assert most_at_once(records) == 2


def test_two_sweeps_on_one_host_and_folder_share_neither_a_card_nor_a_run(host):
    workspace, _ = host
    pids = workspace.path / "pids"
    workspace.scenario(repeats=6, env={"STAND_IN_PIDS": str(pids)})
    children = [
        workspace.start("run", "scenario.yaml", "--out", "out", "--gpus", "0,1") for _ in "ab"
    ]
    assert [(child.communicate(), child.returncode)[1] for child in children] == [0, 0]
    workspace.assert_left_clean()
    assert len(pids.read_text().splitlines()) == 6
    assert_no_card_was_shared(workspace.run())


def test_shards_merge_by_copying(host):
    workspace, _ = host
    workspace.scenario(repeats=3)
    measured = []
    for index in "01":
        run = ("run", "scenario.yaml", "--json", "--out", index, "--shard", f"{index}/2")
        measured += json_lines(workspace.kvscope(*run))
        shutil.copytree(workspace.path / index, workspace.out, dirs_exist_ok=True)
    assert workspace.run() == sorted(measured, key=lambda record: record["repeat"])

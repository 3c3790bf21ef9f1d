"""Choosing an image and writing its command. Nothing is started here."""

import os

import pytest

from profiler.capture.container import Docker, hub_folders, model_folders
from profiler.capture.image import Image
from profiler.core.errors import InputError, MachineError
from profiler.core.machine import Device, Machine
from profiler.runner.plan import plan_sweep
from profiler.scenario import scenario_from_dict
from tests.support.containers import write_program

GPUS = Machine(
    devices=tuple(Device(uuid=f"GPU-{n}", name="NVIDIA L4", visible_as=str(n)) for n in (10, 2))
)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / "config.json").write_text("{}")

    def make(image, installed=("docker", "apptainer"), keys=(), **engine):
        for name in installed:
            write_program(tmp_path / "bin" / name, "false")
        content = {"model": ".", "engine": {"image": image, **engine}, **dict(keys)}
        return plan_sweep(scenario_from_dict(content, tmp_path), GPUS).runs

    return make


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("vllm/vllm-openai:v0.35.0", "0.35.0"),
        ("registry:5000/vllm:v0.8.5.post1-cu128@sha256:ab", "0.8.5.post1"),
        ("vllm/vllm-openai:latest", None),
        ("vendor/vllm:25.09.1-py3", None),
    ],
)
def test_the_version_comes_from_a_tag_that_is_one(plan, image, version):
    assert plan(image)[0].choice.version == version


def test_a_sweep_of_versions_fills_in_the_tag(plan):
    runs = plan("vllm:v{version}", keys={"sweep": {"engine_version": ["0.34", "0.35"]}})
    assert [run.choice.image.name for run in runs] == ["vllm:v0.34.0", "vllm:v0.35.0"]


def test_the_image_is_in_the_id_and_the_runtime_is_not(plan):
    (docker,), (apptainer,) = plan("a:1"), plan("a:1", runtime="apptainer")
    assert (docker.choice.image.runtime, apptainer.choice.image.runtime) == ("docker", "apptainer")
    assert docker.id == apptainer.id != plan("b:1")[0].id


def test_docker_gets_gpus_by_uuid_and_ranks_keep_their_order(plan):
    (run,) = plan("a", keys={"settings": {"tp": 2}, "env": {"HF_TOKEN": "private"}})
    assert '--gpus "device=GPU-10,GPU-2"' in " ".join(run.shown_command)
    assert "HF_TOKEN" in run.shown_command
    assert run.environment()["CUDA_VISIBLE_DEVICES"] == "1,0"


@pytest.mark.parametrize(
    ("image", "keys", "error", "cause"),
    [
        ("a", {"installed": ()}, MachineError, "needs docker or apptainer on PATH"),
        ("docker://a", {"installed": ["docker"]}, MachineError, "needs apptainer on PATH"),
        ("docker://a", {"runtime": "docker"}, InputError, "this form is Apptainer's"),
        ("gone.sif", {}, InputError, "does not exist"),
        ("a:0.34.0", {"version": "0.35"}, InputError, "is release 0.34.0"),
        ("a:{version}", {}, InputError, "Give engine.version"),
    ],
)
def test_refusals(plan, image, keys, error, cause):
    with pytest.raises(error, match=cause):
        plan(image, **keys)


def test_a_daemon_on_another_machine_is_refused(plan, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "ssh://elsewhere.invalid")
    with pytest.raises(MachineError, match="another machine"):
        plan("a")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can play both users")
def test_what_docker_wrote_as_root_becomes_the_users(tmp_path, monkeypatch):
    names = ("hub/old/added", "hub/new/blob", "hub/colleagues", "site/model", "outside")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "hub/link").symlink_to(tmp_path / "outside")
    for name, owner in {"hub": 1234, "hub/old": 1234, "hub/colleagues": 77}.items():
        os.chown(tmp_path / name, owner, owner)
    skip_options = f'echo >>{tmp_path}/calls; while [ "$1" != an-image ]; do shift; done; shift'
    write_program(tmp_path / "docker", "chown", before=skip_options)
    image = Image("an-image", "docker", str(tmp_path / "docker"), tmp_path)
    container = Docker(image, (), (), (tmp_path / "hub", tmp_path / "site"), None)
    monkeypatch.setattr(os, "getuid", lambda: 1234)

    container.return_files()
    container.return_files()

    owners = [(tmp_path / name).lstat().st_uid for name in (*names, "hub/link")]
    assert owners == [1234, 1234, 77, 0, 0, 1234]
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_snapshot_brings_the_folder_of_its_blobs(tmp_path):
    snapshot, blobs = tmp_path / "snapshot", tmp_path / "blobs"
    for folder in (snapshot, blobs):
        folder.mkdir()
    (blobs / "1").touch()
    (snapshot / "config.json").symlink_to("../blobs/1")
    assert model_folders(snapshot) == [snapshot, blobs]


def test_the_hub_cache_may_be_outside_its_home():
    folders = hub_folders({"XDG_CACHE_HOME": "/x", "HUGGINGFACE_HUB_CACHE": "/big"})
    assert list(map(str, folders)) == ["/x/huggingface", "/big"]

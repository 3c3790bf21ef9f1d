"""What a job asks for, and whom it runs as. No scheduler is needed."""

import pytest
from ruamel.yaml import YAML

from profiler.cluster import kubernetes, slurm
from profiler.core.errors import InputError
from profiler.scenario import scenario_from_dict


@pytest.fixture
def draft(tmp_path):
    def make(backend, **keys):
        scenario = scenario_from_dict({"model": "Qwen/Qwen3-4B", **keys}, tmp_path)
        return backend.draft(scenario, tmp_path / "out", None)

    return make


def pod_of(drafted):
    return YAML(typ="safe").load(drafted.text(0))["spec"]["template"]["spec"]


def tgi(version):
    return {"name": "tgi", "image": f"example.org/tgi:{version}"}


def test_slurm_asks_for_cores_and_memory_for_each_gpu(draft):
    drafted = draft(slurm, settings={"tp": 2}, slurm={"cpus_per_gpu": 4, "memory_per_gpu": "24GiB"})
    assert {"--cpus-per-task=8", "--mem=49152M"} <= set(drafted.text().split())
    assert drafted.notes == ()


def test_slurm_says_what_is_left_to_the_sites_default(draft):
    assert len(draft(slurm).notes) == 2
    (note,) = draft(slurm, slurm={"options": ["--cpus-per-gpu=4"]}).notes
    assert "Set slurm.memory_per_gpu" in note
    with pytest.raises(InputError, match="memory_per_gpu and --mem-per-cpu ask for the same"):
        draft(slurm, slurm={"memory_per_gpu": "8GiB", "options": ["--mem-per-cpu=1G"]})


def test_vllms_pod_is_in_group_0_and_may_have_a_runtime_class(draft):
    pod = pod_of(draft(kubernetes, kubernetes={"runtime_class": "nvidia"}))
    wanted = {"runAsUser": 1000, "runAsGroup": 0, "runAsNonRoot": True}
    assert pod["securityContext"].items() >= wanted.items()
    assert pod["runtimeClassName"] == "nvidia"
    assert "runtimeClassName" not in pod_of(draft(kubernetes))


@pytest.mark.parametrize(
    ("version", "python", "user"),
    [
        ("2.3.0", "/opt/conda/bin/python", 1000),
        ("3.1.0", "/opt/conda/bin/python", 1000),
        ("3.1.1", "/usr/src/.venv/bin/python", 0),
        ("latest", "/usr/src/.venv/bin/python", 0),
    ],
)
def test_tgis_pod_suits_its_release(draft, version, python, user):
    drafted = draft(kubernetes, engine=tgi(version))
    pod = pod_of(drafted)
    assert (pod["containers"][0]["command"][0], pod["securityContext"]["runAsUser"]) == (
        python,
        user,
    )
    assert any("run as root" in note for note in drafted.notes) == (user == 0)


def test_a_chosen_user_is_kept_with_a_note(draft):
    drafted = draft(kubernetes, engine=tgi("3.3.5"), kubernetes={"user": 7})
    assert pod_of(drafted)["securityContext"]["runAsUser"] == 7
    assert "needs root" in drafted.notes[0]


@pytest.mark.slow
def test_an_image_whose_python_is_too_old_is_refused(draft):
    with pytest.raises(InputError, match=r"tgi:2\.2\.0 is too old for kvscope"):
        draft(kubernetes, engine=tgi("2.2.0")).text()
    assert pod_of(draft(kubernetes, engine=tgi("2.2.0"), kubernetes={"python": "/mine"}))

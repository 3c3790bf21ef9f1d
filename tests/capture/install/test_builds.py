"""engine.install and bisect, with the real uv, on stand-in releases from an index on loopback."""

import json
import subprocess
import sys

import pytest

from profiler.capture.install import choose_engine, pin_engine
from profiler.core.spec import EngineSpec
from profiler.core.units import GIB
from tests.support.cli import ROOT, json_lines

pytestmark = pytest.mark.slow

MAIN = """
import os, sys
def main():
    os.environ.update(STAND_IN_VERSION={version!r}, STAND_IN_START_S="0", STAND_IN_FAULT={fault!r})
    sys.path.insert(0, {root!r})
    from tests.support import vllm_stand_in as server
    server.ACTIVATION += {more_gib} * server.GIB
    with open("starts", "a") as file:
        print({version!r}, file=file)
    del sys.argv[1]
    server.main()
"""
BACKEND = """
import glob, os, shutil
def build_wheel(folder, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], folder))
"""
NIGHTLY, NEXT_NIGHTLY = "0.19.1rc1.dev12+gf013de39", "0.19.1rc1.dev13+g0aa51c07"


def publish(index, version, more_gib=0, fault="", requires=()):
    """Returns the wheel's name."""
    main = MAIN.format(version=version, more_gib=more_gib, fault=fault, root=str(ROOT))
    files = {"vllm/__init__.py": "", "vllm/entrypoints/cli/main.py": main}
    index.add_wheel("vllm", version, files, requires)
    return f"vllm-{version}-py3-none-any.whl"


def starts(workspace):
    return (workspace.path / "starts").read_text().split()


def bisect(workspace, *args, status=0):
    return workspace.kvscope("bisect", "scenario.yaml", "--out", "out", *args, status=status)


@pytest.fixture
def host(gpu_workspace, index):
    index.add_wheel("setuptools", "80.0")
    gpu_workspace.scenario(engine="vllm")
    return gpu_workspace


@pytest.mark.timeout(300)
def test_bisect_finds_a_step_among_16_releases_in_6_starts_and_resumes(host, index):
    for patch in range(16):
        publish(index, f"0.19.{patch}", more_gib=2 * (patch >= 11))
    ends = ("--good", "0.19.0", "--bad", "0.19.15")
    answer = json_lines(bisect(host, *ends, "--json"))[-1]
    assert [answer[key] for key in ("first_bad", "last_good", "is_exact")] == [
        "0.19.11",
        "0.19.10",
        True,
    ]
    assert answer["starts"] == len(starts(host)) <= 6
    assert answer["comparison"]["cause_bytes"]["activation"] == 2 * GIB

    text = bisect(host, *ends).stdout
    assert text.startswith("0.19.11 is the first that fails the gate.")
    assert "peak activation +2.00 GiB" in text
    passing = bisect(host, *ends, "--max-loss", "50%", "--json", status=2)
    assert json_lines(passing)[-1]["first_bad"] is None
    assert len(starts(host)) == answer["starts"]


@pytest.mark.timeout(300)
def test_bisect_gives_a_range_where_releases_cannot_be_installed_or_crash(host, index):
    publish(index, "0.19.0")
    publish(index, "0.19.1", requires=["no-such-package"])
    publish(index, "0.19.2", fault="crash")
    publish(index, "0.19.3", more_gib=2)
    *trials, answer = json_lines(bisect(host, "--good", "0.19.0", "--bad", "0.19.3", "--json"))
    assert (answer["is_exact"], answer["candidates"]) == (False, ["0.19.1", "0.19.2", "0.19.3"])
    reasons = {each["build"]: each["reason"] for each in trials if each["verdict"] == "skipped"}
    assert "no-such-package" in reasons["0.19.1"]
    assert "flash_attn" in reasons["0.19.2"]
    assert "both ends" in bisect(host, "--good", "0.19.0", "--bad", "0.19.2", status=3).stderr


@pytest.mark.extended
@pytest.mark.timeout(300)
def test_bisect_sees_a_point_that_fails_sooner_than_the_first(host, index):
    for patch, more_gib in enumerate([0, 1, 1, 3]):
        publish(index, f"0.19.{patch}", more_gib)
    # 1 GiB less leaves the long context no room, and is within the threshold for the short one.
    host.scenario(engine="vllm", sweep={"max_model_len": [1024, 36000]})
    args = ("--good", "0.19.0", "--bad", "0.19.3", "--max-loss", "30%", "--json")
    answer = json_lines(bisect(host, *args))[-1]
    assert answer["first_bad"] == "0.19.1"
    assert answer["comparison"]["new"]["outcome"] == "kv_cache_too_small"


@pytest.mark.timeout(300)
def test_a_nightly_index_is_asked_each_time_and_its_password_is_never_stored(host, index):
    index.login = "team:hunter2-secret"
    url = index.url.replace("//", f"//{index.login}@")
    host.env["PIP_INDEX_URL"] = f"{index.root}/simple"
    host.scenario(engine={"install": f"vllm --pre --extra-index-url {url}"})
    publish(index, NIGHTLY)
    (first,) = host.run()
    assert (first["engine_version"], first["warnings"]) == (NIGHTLY, [])
    assert host.run() == [first]
    publish(index, NEXT_NIGHTLY, more_gib=2)
    done = host.kvscope("run", "scenario.yaml", "--out", "out")
    assert starts(host) == [NIGHTLY, NEXT_NIGHTLY]
    (compared,) = json_lines(host.kvscope("compare", "out", "--json", status=1))
    assert [compared[side]["engine_version"] for side in ("base", "new")] == starts(host)
    assert len(json_lines(host.kvscope("report", f"out@{NIGHTLY}", "--json"))) == 1
    stored = [*host.out.rglob("*.*"), *host.path.glob("own-cache/engines/*/install*")]
    texts = [done.stdout, done.stderr, *(each.read_text() for each in stored if each.is_file())]
    assert not [text for text in texts if "hunter2" in text]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_wheel_that_is_replaced_in_place_is_another_build(host, index, is_remote):
    for more_gib in (0, 2):
        name = publish(index, "0.19.0", more_gib)
        (host.path / name).write_bytes(index.files[name][0])
        host.scenario(engine={"install": f"{index.root}/files/{name}" if is_remote else name})
        host.run()
    (compared,) = json_lines(host.kvscope("compare", "out", "--json", status=1))
    assert [each["name"] for each in compared["differences"]] == ["build"]


@pytest.mark.timeout(300)
def test_a_branch_is_followed_and_flags_are_for_the_version_that_it_installs(host, index):
    repository = host.path / "fork"
    repository.mkdir()
    (repository / "backend.py").write_text(BACKEND)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (repository / "pyproject.toml").write_text(system)

    def git(*args):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        return subprocess.check_output(["git", *author, *args], cwd=repository, text=True).strip()

    git("init", "-q", "-b", "main")
    host.scenario(engine={"install": f"git+{repository.as_uri()}@main"})
    for version in (NIGHTLY, NEXT_NIGHTLY):
        for wheel in repository.glob("*.whl"):
            wheel.unlink()
        name = publish(index, version)
        (repository / name).write_bytes(index.files[name][0])
        git("add", "-A")
        git("commit", "-qm", version)
        (record,) = host.run()
        assert record["engine_version"] == version
        assert record["engine_build"]["source"].endswith(git("rev-parse", "HEAD"))
    evidence = json.loads((host.out / record["id"] / "evidence.json").read_text())
    assert evidence["engine_version"] == "0.19.1rc1.dev13"
    assert host.run() == [record]
    assert starts(host) == [NIGHTLY, NEXT_NIGHTLY]


def test_a_requirement_for_a_release_is_that_release(workspace, index):
    def dry_run(**engine):
        workspace.scenario(engine=engine)
        (run,) = workspace.run("--dry-run")
        return run["id"], run["command"]

    assert dry_run(install="vllm == 0.35.0") == dry_run(version="0.35.0")
    publish(index, "0.35.0")
    newest = pin_engine(choose_engine(EngineSpec(install="vllm>=0.34"), "cpu"))
    assert newest == choose_engine(EngineSpec(version="0.35.0"), "cpu")


@pytest.mark.timeout(300)
def test_a_patch_to_the_users_own_vllm_is_another_build(host, index):
    wheel = host.path / publish(index, "0.19.0")
    wheel.write_bytes(index.files[wheel.name][0])
    for args in (["venv", "-p", sys.executable, "own"], ["pip", "install", "-p", "own", wheel]):
        subprocess.run([sys.executable, "-m", "uv", "-q", *args], cwd=host.path, check=True)
    host.scenario(engine={"command": ["./own/bin/vllm", "serve"]})
    (before,) = host.run()
    assert (host.run(), len(starts(host))) == ([before], 1)
    (main,) = host.path.glob("own/lib/*/site-packages/vllm/entrypoints/cli/main.py")
    main.write_text(main.read_text().replace("+= 0", "+= 2"))
    (after,) = host.run()
    assert after["id"] == before["id"]
    assert after["observed"]["kv_cache_tokens"] < before["observed"]["kv_cache_tokens"]
    assert json_lines(host.kvscope("report", "out", "--json")) == [after]
    assert json_lines(host.kvscope("report", "out/.earlier", "--json")) == [before]

import pytest

from tests.support.cli import Workspace
from tests.support.nvml import StandInNvml


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture
def nvml(tmp_path):
    return StandInNvml.create(tmp_path, count=2)


@pytest.fixture
def gpu_workspace(tmp_path, nvml):
    return Workspace(tmp_path, nvml.env | {"KVSCOPE_CACHE_DIR": str(tmp_path / "own-cache")})


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist a file stays on one worker, and only one worker ever starts real vLLM."""
    for item in items:
        starts_vllm = item.path.parent.name in ("real", "gpu")
        item.add_marker(pytest.mark.xdist_group("vllm" if starts_vllm else str(item.path)))
    # The real starts take longest, so they begin first.
    items.sort(key=lambda item: item.path.parent.name != "real")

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
    return Workspace(tmp_path, nvml.env)

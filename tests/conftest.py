import os
import signal

import pytest

from tests.support.cli import Workspace
from tests.support.nvml import StandInNvml

GROUPS = {"real": "vllm", "gpu": "vllm", "simulated": "simulated"}
MAY_INSTALL_AN_ENGINE = (*GROUPS, "real_transformers")
INSTALL_TIMEOUT_S = 1800


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked `extended`")


def pytest_configure(config):
    """Set up this process, and with it every child that a test starts."""
    # A background job starts with SIGINT ignored. Children inherit that, but not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # No socket can exist at this path, so a real `docker` reaches no daemon.
    os.environ["DOCKER_HOST"] = f"unix://{os.devnull}/docker.sock"
    os.environ.pop("DOCKER_CONTEXT", None)  # it can take precedence over DOCKER_HOST


def pytest_report_header(config):
    return [] if config.getoption("--all") else "without --all: `extended` tests are deselected"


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
def pytest_collection_modifyitems(config, items):
    """Under xdist a file stays on one worker, and only one worker ever starts real vLLM."""
    if not config.getoption("--all"):
        extended = [item for item in items if item.get_closest_marker("extended")]
        config.hook.pytest_deselected(items=extended)
        items[:] = [item for item in items if item not in extended]
    for item in items:
        folder = item.path.parent.name
        item.add_marker(pytest.mark.xdist_group(GROUPS.get(folder, str(item.path))))
        if folder in MAY_INSTALL_AN_ENGINE:
            item.add_marker(pytest.mark.timeout(INSTALL_TIMEOUT_S))
    # The longest files begin first, so that the workers end together.
    has_quick_tests = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.parent.name != "real", item.path in has_quick_tests))

import os
import sys

import pytest

from tests.capture.install.stand_ins import Compiler, Index


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test sees the machine's cache, index settings or vLLM."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "SSL_CERT_")) or name == "CXX":
            monkeypatch.delenv(name)
    monkeypatch.setenv("KVSCOPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def own_bin(tmp_path, monkeypatch):
    """An empty PATH, and an empty folder that stands for the one kvscope's Python is in."""
    folder = tmp_path / "own" / "bin"
    folder.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    return folder


@pytest.fixture
def index(monkeypatch):
    with Index() as served:
        monkeypatch.setenv("PIP_INDEX_URL", served.url)
        yield served


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    stand_in = Compiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(stand_in.program))
    return stand_in

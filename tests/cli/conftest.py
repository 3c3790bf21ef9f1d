import sys

import pytest

from profiler.cli.main import main


@pytest.fixture
def kvscope(workspace, monkeypatch, capsys):
    """The command in this process, which is several times quicker than a child."""
    monkeypatch.chdir(workspace.path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for process_wide in ("signal.signal", "gc.set_threshold", "gc.freeze"):
        monkeypatch.setattr(process_wide, lambda *_: None)

    def call(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["kvscope", *args])
        with pytest.raises(SystemExit) as ended:
            main()
        captured = capsys.readouterr()
        assert ended.value.code == status, captured.err
        return captured

    return call

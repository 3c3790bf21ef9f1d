from pathlib import Path
from textwrap import dedent

import pytest

from profiler.core.errors import InputError
from profiler.scenario import load_scenario


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load text as `s.yaml`. Unless `model` is None, line 1 names a model and the text follows."""
    monkeypatch.chdir(tmp_path)

    def load(text, model="org/model"):
        head = "" if model is None else f"model: {model}\n"
        content = text if isinstance(text, bytes) else (head + dedent(text).lstrip("\n")).encode()
        Path("s.yaml").write_bytes(content)
        return load_scenario(Path("s.yaml"))

    return load


@pytest.fixture
def refusal(load):
    """The message with which the text is refused."""

    def refusal(text, **options):
        with pytest.raises(InputError) as caught:
            load(text, **options)
        return str(caught.value)

    return refusal

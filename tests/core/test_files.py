import pytest

from profiler.core.files import decode_text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(
    "text",
    ["model: gpt2", "gpu;€\nBüro;1\n", "# a comment\n" * 30_000 + "model: café\n"],
    ids=["ascii", "short", "late accent"],
)
def test_saved_text_is_read_back(text, encoding):
    content = text.encode(encoding)
    assert decode_text(content)[0] == text

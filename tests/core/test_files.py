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


def test_a_byte_that_cp1252_lacks_leaves_the_other_letters_as_they_are():
    content = "# pasted ”\n".encode() + "site: café, München\n".encode("cp1252")
    assert decode_text(content)[0].endswith("site: café, München\n")


def test_an_empty_file_is_empty_text_with_no_warning(caplog):
    assert (decode_text(b""), caplog.records) == (("", "utf-8"), [])

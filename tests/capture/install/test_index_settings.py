import pytest

from profiler.capture.package_index import IndexSettings
from profiler.core.errors import InputError


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return tmp_path / "pip.conf"


def test_pips_file_reaches_uv(pip_conf, tmp_path, monkeypatch):
    (tmp_path / "wheels").mkdir()
    monkeypatch.chdir(tmp_path)
    pip_conf.write_text(
        "[global]\nindex-url = https://old.invalid\ncert = ca.pem\n"
        "extra-index-url =\n  https://a.invalid\n  https://b.invalid\n"
        "[install]\nindex_url = https://me:100%25@main.invalid\nfind-links = wheels gone\n"
    )

    assert IndexSettings.read().variables_for_uv == {
        "UV_DEFAULT_INDEX": "https://me:100%25@main.invalid",
        "UV_INDEX": "https://a.invalid https://b.invalid",
        "UV_INDEX_STRATEGY": "unsafe-best-match",
        "UV_FIND_LINKS": str(tmp_path / "wheels"),
        "SSL_CERT_FILE": str(tmp_path / "ca.pem"),
    }


def test_uvs_variable_beats_pips_which_beats_pips_file(pip_conf, monkeypatch):
    pip_conf.write_text("[global]\nindex-url = https://file.invalid\n")
    monkeypatch.setenv("PIP_INDEX_URL", "https://pip.invalid")
    assert IndexSettings.read().merged.index == "https://pip.invalid"

    monkeypatch.setenv("UV_DEFAULT_INDEX", "mirror=https://uv.invalid")
    assert IndexSettings.read().merged.index == "https://uv.invalid"
    assert "UV_DEFAULT_INDEX" not in IndexSettings.read().variables_for_uv


def test_uvs_file_is_read_for_our_own_download(tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text(
        '[[index]]\nurl = "https://extra.invalid"\n'
        '[[index]]\nurl = "https://main.invalid"\ndefault = true\n'
    )
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))

    settings = IndexSettings.read()

    assert settings.merged.index == "https://main.invalid"
    assert settings.merged.extra_indexes == ("https://extra.invalid",)
    assert settings.variables_for_uv == {}


def test_a_broken_file_is_named_and_not_quoted(pip_conf):
    pip_conf.write_text("index-url = https://me:secret@main.invalid\n")

    with pytest.raises(InputError, match=r"pip\.conf") as caught:
        IndexSettings.read()
    assert "secret" not in str(caught.value)

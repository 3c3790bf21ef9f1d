from pathlib import Path

import pytest
from packaging.version import Version

from profiler.core.build import whole_version
from profiler.core.requirement import Install, read_install


@pytest.mark.parametrize(
    ("stated", "kept"),
    [
        ("0.35.0+cpu", "0.35.0"),
        ("0.11.0+torch271", "0.11.0"),
        ("0.9.0+rocm6.4.1", "0.9.0"),
        ("0.11.1rc6.dev16+g933cdea44.cu129", "0.11.1rc6.dev16+g933cdea44"),
        ("0.11.2.dev690+g67475a6e8.d20251209", "0.11.2.dev690+g67475a6e8.d20251209"),
        ("0.35.0+custom", "0.35.0+custom"),
    ],
)
def test_a_version_keeps_its_commit_and_not_its_hardware(stated, kept):
    assert whole_version(Version(stated)) == kept


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("https://me:hunter2@host/vllm-0.36.0.dev1%2Bgabc-cp38-abi3-any.whl", "0.36.0.dev1+gabc"),
        ("https://host/vllm-0.35.0-py3-none-any.whl?X-Amz-Signature=hunter2", "0.35.0"),
        ("vllm @ git+https://hunter2@host/vllm.git@main", None),
        ("uv pip install -U vllm --pre --index=https://me:hunter2@host/nightly", None),
    ],
)
def test_credentials_reach_uv_and_are_not_shown(text, version):
    install = Install.parse(read_install(text, Path()))
    assert ("hunter2" in str(install), "hunter2" in install.shown) == (True, False)
    assert install.version == version


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5013de39", "needs its repository"),
        ("0.35.0", "engine.version"),
        ("nightly", "--pre --extra-index-url"),
        ("vllm-nightly", "a package of that name"),
        ("main", "@BRANCH"),
        ("https://host/vllm.git@main", r"git\+https"),
        ("vllm torch", "not one requirement"),
        ("vllm --extra-index x", "--extra-index-url"),
        ("dist/vllm.whl", "does not exist"),
    ],
)
def test_a_wrong_install_says_what_to_write(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_install(text, tmp_path)

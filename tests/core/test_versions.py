import pytest

from profiler.core.value_types import Release, parse_as
from profiler.engines.vllm.http import served_version


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("0.29.0+5013de39.dev", "0.29.0+5013de39.dev"),
        ("v0.19.2rc1.dev134+gfe9c3d6c5", "0.19.2rc1.dev134+gfe9c3d6c5"),
        ("0.11.0+rhai5", "0.11.0+rhai5"),
        ("v0.29.0-cu129", "0.29.0+cu129"),
        ("v0.29.0-x86_64-ubuntu2404", "0.29.0+x86.64.ubuntu2404"),
        ("0.6.3.post1-vendor", "0.6.3.post1+vendor"),
        ("0.10.1.1+nv25.10+fix", "0.10.1.1+nv25.10.fix"),
        ("0.8.5.vendor2", "0.8.5+vendor2"),
        ("0.29.0+", "0.29.0"),
    ],
)
def test_a_build_is_read_with_its_release(typed, read):
    assert parse_as(Release, typed) == read


@pytest.mark.parametrize("typed", ["latest", "0.2x", "0.29.x", "nightly-0.29.0", "0.29.0 0.30.0"])
def test_text_that_names_no_release_is_refused(typed):
    with pytest.raises(ValueError, match="expected a version"):
        parse_as(Release, typed)


def test_a_server_may_report_a_vendors_build():
    assert served_version('{"version": "0.29.0-vendor.3"}') == "0.29.0+vendor.3"

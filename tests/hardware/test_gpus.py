import pytest

from profiler.core.errors import InputError
from profiler.hardware import catalogue, find_gpu

GIB = 2**30


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("h100", "H100 SXM"),
        ("h100-nvl", "H100 NVL"),
        ("H100_PCIe", "H100 PCIe"),
        ("A100-80GB", "A100 SXM 80GB"),
        ("a100 40g", "A100 SXM 40GB"),
        ("a10", "A10"),
        ("a10g", "A10G"),
        ("l4", "L4"),
        ("rtx4090", "RTX 4090"),
    ],
)
def test_loose_names(typed, name):
    assert find_gpu(typed).name == name


def test_every_nvml_name_finds_its_own_card():
    known = [gpu for gpu in catalogue() if gpu.nvml_name and gpu.total_bytes]
    assert [find_gpu(gpu.nvml_name) for gpu in known] == known


def test_the_total_is_what_cuda_sees_and_not_the_marketed_size():
    assert find_gpu("h100").total_bytes == pytest.approx(79.19 * GIB)


def test_a_size_means_its_unit():
    assert (find_gpu("24GiB").total_bytes, find_gpu("24GB").total_bytes) == (24 * GIB, 24 * 10**9)


def test_a_given_total_settles_the_size_and_admits_any_name():
    assert find_gpu("a100", 79 * GIB).name == "A100 SXM 80GB"
    stranger = find_gpu("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9 * GIB)
    assert (stranger.total_bytes, stranger.compute_capability) == (9 * GIB, None)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("a100", "several sizes"),
        ("L40", "Did you mean 'L40S'"),
        ("0GiB", "Unknown GPU"),
        ("RTX 3050", "has not been published"),
    ],
)
def test_we_never_guess_a_total(typed, message):
    with pytest.raises(InputError, match=message):
        find_gpu(typed)

import csv

import pytest

from profiler.core.errors import InputError
from profiler.hardware import catalogue, find_gpu, split_count
from tests.support.shared import SHARED, needs_shared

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
        ("h100sxm5", "H100 SXM"),
        ("h200", "H200 SXM"),
        ("gh200", "GH200"),
        ("NVIDIA GH200 120GB", "GH200"),
        ("DGX Spark", "GB10"),
        ("GB10 (DGX Spark)", "GB10"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("L40", "L40"),
        ("rtxa6000", "RTX A6000"),
        ("rtx6000ada", "RTX 6000 Ada"),
        ("RTX 6000 Blackwell", "RTX PRO 6000 Server"),
        ("5060ti", "RTX 5060 Ti 16GB"),
        ("rtx5060ti16gb", "RTX 5060 Ti 16GB"),
        ("rtx306012gb", "RTX 3060 12GB"),
        ("2xh100", "H100 SXM"),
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
        ("a100 pcie", "several sizes"),
        ("h100 pice", "Did you mean 'H100 PCIe'"),
        ("0GiB", "Unknown GPU"),
        ("RTX 3050", "has not been published"),
    ],
)
def test_we_never_guess_a_total(typed, message):
    with pytest.raises(InputError, match=message):
        find_gpu(typed)


@pytest.mark.parametrize(
    "typed",
    ["5070ti", "RTX 5060", "RTX 4060 Ti 8GB", "RTX 3060 Ti", "RTX 6000", "GB300", "A30", "200"],
)
def test_an_unknown_card_is_not_answered_with_another(typed):
    with pytest.raises(InputError, match="Unknown GPU") as raised:
        find_gpu(typed)
    rest = str(raised.value).replace(typed, "")
    assert not [gpu.name for gpu in catalogue() if gpu.name in rest]


@pytest.mark.parametrize(
    ("typed", "parts"),
    [
        ("2xh100", (2, "h100")),
        ("8 × H100 NVL", (8, "H100 NVL")),
        ("l40sx4", (4, "l40s")),
        ("A100-80GB:8", (8, "A100-80GB")),
        ("RTX 50", (None, "RTX 50")),
        ("2x24GiB", (2, "24GiB")),
    ],
)
def test_a_count_may_come_first_or_last(typed, parts):
    assert split_count(typed) == parts


@pytest.mark.parametrize(
    ("size", "card"),
    [
        ("79.19GiB", "H100 SXM"),
        ("79.18 GiB", "H100 SXM"),
        ("81090MiB", "H100 SXM"),
        ("79.25GiB", "A100 SXM 80GB"),
        ("44.40GiB", "L40S"),
        ("23.56GiB", "RTX 3090"),
        ("121.63GiB", "GB10"),
        ("79.22GiB", None),  # as near to an H100 as to an A100
        ("15.73GiB", None),  # near a V100, but not its total
        ("12GiB", None),
        ("24GiB", None),
        ("1MiB", None),
    ],
)
def test_a_total_alone_finds_the_card_that_has_it(size, card):
    gpu = find_gpu(size)
    assert gpu.taken_for == card
    assert gpu.compute_capability == (card and find_gpu(card).compute_capability)
    assert find_gpu(gpu.name) == find_gpu(gpu.name, gpu.total_bytes) == gpu


def test_a_card_with_a_name_of_its_own_is_not_taken_for_another():
    assert find_gpu("NVIDIA A30", find_gpu("4090").total_bytes).taken_for is None


@needs_shared
def test_the_cards_in_the_field_are_found_by_every_name():
    with (SHARED / "field" / "gpus.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows
    for row in rows:
        name = row["name"].lower()
        spellings = name, name.replace(" ", ""), name.replace(" ", "-"), f"2x{name}"
        gpu = find_gpu(row["nvml_name"])
        assert (gpu.nvml_name, gpu.compute_capability) == (
            row["nvml_name"],
            float(row["compute_capability"]),
        )
        assert {find_gpu(each) for each in spellings} == {gpu}

"""How a request's GPU, given with a count or only as a total, reaches the prediction."""

import pytest

from profiler.core.errors import InputError
from profiler.estimate import predict, read_request
from profiler.hardware import find_gpu


def request(gpu, **fields):
    return read_request({"model": "Qwen/Qwen3-8B", "gpu": gpu, **fields})


@pytest.mark.parametrize(
    ("gpu", "fields"),
    [
        ("1xh100", {}),
        ("2xh100", {"settings": {"tensor_parallel_size": 2}}),
        ("2xh100", {"extra_args": ["-tp", "2"]}),
        ("h100:4", {"settings": {"tensor_parallel_size": 2, "data_parallel_size": 2}}),
    ],
)
def test_a_count_that_agrees_with_the_layout_changes_nothing(gpu, fields):
    assert request(gpu, **fields) == request("h100", **fields)


@pytest.mark.parametrize(
    ("gpu", "settings", "message"),
    [
        ("2xh100", {}, "is 2 GPUs, but the settings use 1. Set tensor_parallel_size to 2, or"),
        (
            "2xh100",
            {"tensor_parallel_size": 2, "data_parallel_size": 2},
            r"use 4 \(tensor_parallel_size 2 × data_parallel_size 2\). Set .* to 1,",
        ),
        ("3xh100", {"data_parallel_size": 2}, "Change the layout, or give the GPU as 'h100'"),
    ],
)
def test_a_count_that_disagrees_is_refused(gpu, settings, message):
    with pytest.raises(InputError, match=message):
        request(gpu, settings=settings)


@pytest.mark.parametrize("card", ["h100", "l40s", "a100-40gb", "a100-80gb", "t4"])
@pytest.mark.parametrize("version", ["0.10.1", "0.19.0"])
def test_a_total_alone_has_the_defaults_and_constants_of_its_card(card, version):
    total = find_gpu(card).total_bytes
    named, sized = (
        predict(request(gpu, gpu_total_bytes=total, engine_version=version))
        for gpu in (card, f"{total / 2**30:.2f}GiB")
    )
    assert (sized.predicted, sized.settings) == (named.predicted, named.settings)
    assert sized.gpu.endswith(f"GiB GPU (taken for {named.gpu})")


def test_unified_memory_is_warned_of():
    assert "shares its memory with the host" in " ".join(predict(request("dgx spark")).warnings)

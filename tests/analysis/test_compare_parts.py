"""`compare` with data-parallel engines, a drafter and LoRA buffers."""

import pytest

from profiler.core.figures import PART_OF, Pool
from profiler.reporting.comparison import headline
from tests.analysis.test_compare import GIB, TOKENS_PER_GIB, causes, only
from tests.support.records import sized

NO_PARTS = dict.fromkeys(PART_OF, 0)


def engines(count, **sizes):
    one = sized(**sizes)
    tokens, requests = one.observed.kv_cache_tokens, one.observed.max_concurrency
    pools = (Pool(kv_cache_tokens=tokens, max_concurrency=requests),) * count
    server = Pool(kv_cache_tokens=count * tokens, max_concurrency=count * requests)
    return one.model_copy(update={"engine_pools": pools, "server_pool": server})


def test_one_engine_fewer_is_a_loss_of_its_pool():
    comparison = only(engines(2), sized())
    lost = sized().observed.kv_cache_tokens
    assert (comparison.status, causes(comparison)) == ("regressed", {"engines": -lost})
    assert headline(comparison).endswith("(−50.0%): data-parallel engines 2 → 1")


@pytest.mark.parametrize(("before", "after"), [(4, 4), (4, 2), (2, 4)])
def test_a_byte_per_device_costs_once_in_every_engine_that_stays(before, after):
    found = causes(only(engines(before), engines(after, weights=16)))
    assert found.pop("weights") == -min(before, after) * TOKENS_PER_GIB
    assert found.keys() == ({"engines"} if before != after else set())


@pytest.mark.parametrize("cause", ["drafter_weights", "lora"])
def test_a_part_of_the_weights_is_counted_once(cause):
    new = sized(weights=18, observed=NO_PARTS | {f"{cause}_bytes": 2 * GIB})
    assert causes(only(sized(observed=NO_PARTS), new)) == {
        "weights": -TOKENS_PER_GIB,
        cause: -2 * TOKENS_PER_GIB,
    }


def test_a_part_that_one_side_does_not_give_stays_in_the_weights():
    new = sized(weights=17, observed={"lora_bytes": 2 * GIB})
    assert causes(only(sized(), new)) == {"weights": -2 * TOKENS_PER_GIB}


def test_the_drafters_layers_are_apart_from_the_models_bytes_per_token():
    base = sized(observed=NO_PARTS)
    drafter = {"drafter_kv_cache_bytes": base.observed.kv_cache_bytes // 8}
    comparison = only(base, sized(per_token=2**17 * 8 // 7, observed=NO_PARTS | drafter))
    found = causes(comparison)
    assert found.pop("drafter_kv_cache") == pytest.approx(comparison.token_change, abs=16)
    assert found.keys() <= {"unexplained"}
    assert "drafter KV" in headline(comparison)

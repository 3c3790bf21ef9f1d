from collections import Counter
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler.analysis.plan import make_plan, read_plan_request, search
from profiler.analysis.plan.request import offers_for
from profiler.analysis.plan.roofline import bounds_of
from profiler.analysis.plan.search import try_settings
from profiler.core.errors import InputError
from profiler.core.prediction import RiskKind
from profiler.core.settings import Settings
from profiler.estimate import load_calibration, predict, read_request
from profiler.hardware import find_gpu
from profiler.hardware.offers import Offer
from profiler.records.measurement_file import read_measurements
from tests.support.cli import ROOT

LLAMA_70B, LLAMA_8B = (f"meta-llama/Llama-3.1-{size}-Instruct" for size in ("70B", "8B"))
INSTANCES, _ = offers_for((), (), ())


def question(model=LLAMA_8B, context=8192, concurrency=1, request=None, **allowed):
    asked = read_request({"model": model, "gpu": ""} | (request or {}))
    return read_plan_request(asked, context, concurrency, load_calibration())._replace(**allowed)


def on(gpu, count, asked):
    return search.fit(asked, Offer(find_gpu(gpu), count))


def with_only(request, *names):
    kept = ("max_model_len", "dtype", "kv_cache_dtype", "quantization", *names)
    return request.replace(
        settings=Settings(**{name: getattr(request.settings, name) for name in kept})
    )


GIVEN = {
    "The start's release and settings": lambda request: request,
    "Its release, precision and utilization": lambda request: with_only(
        request, "gpu_memory_utilization"
    ),
}


@cache
def promises(row):
    counts = Counter()
    for start in read_measurements(ROOT / "results" / "published" / "vllm.jsonl"):
        own, figures = start.request.settings, start.figures
        held = figures.get("max_concurrency") or figures.get("kv_cache_tokens", 0) / (
            own.max_model_len or 2**62
        )
        if start.outcome == "ok" and not held:
            continue  # its log states no capacity
        try:
            asked = read_plan_request(GIVEN[row](start.request), None, 1, load_calibration())
        except InputError:  # a context beyond the model's
            continue
        gpu = find_gpu(start.request.gpu, start.request.gpu_total_bytes)
        trial = search.fit(asked, Offer(gpu, own.device_count))
        measured = held if start.outcome == "ok" else 0
        counts["asked"] += 1
        counts["over"] += trial.fits and int(trial.requests) > measured
        counts["refused"] += not trial.fits and measured >= 1
    return counts


@pytest.mark.slow
def test_it_promises_more_than_was_measured_in_under_5_percent_of_starts():
    row = "The start's release and settings"
    assert promises(row)["over"] / promises(row)["asked"] < 0.05


@pytest.mark.parametrize("row", GIVEN)
@pytest.mark.slow
def test_the_manual_states_how_often_it_promises_too_much(row):
    counts = promises(row)
    cells = (
        f"{counts[name]} ({counts[name] / counts['asked']:.1%})" for name in ("over", "refused")
    )
    page = (ROOT / "docs" / "planning.md").read_text()
    assert f"| {row} | {' | '.join(cells)} |" in page
    assert f"the {counts['asked']} [published" in page


questions = st.builds(
    question,
    st.sampled_from([LLAMA_8B, LLAMA_70B, "google/gemma-3-27b-it", "Qwen/Qwen2.5-7B-Instruct"]),
    st.integers(64, 32_768),
    st.integers(1, 40) | st.integers(1, 3000),
    allows_fp8_kv=st.booleans(),
    allows_quantized=st.booleans(),
)


@settings(max_examples=15, deadline=None)
@given(questions)
@pytest.mark.slow
def test_each_option_fits_by_estimates_own_interval_and_the_cheapest_is_first(asked):
    options = make_plan(asked, INSTANCES).options
    prices = [each.offer.usd_per_hour or float("inf") for each in options]
    assert prices == sorted(prices)
    for option in options:
        prediction = predict(
            asked.request.replace(gpu=option.offer.gpu.name, settings=option.settings)
        )
        assert prediction.outcome == "ok"
        engines = option.settings.data_parallel_size or 1
        held = engines * prediction.interval["max_concurrency"][0]
        assert held >= option.requests >= asked.concurrency
        assert engines * prediction.settings["max_num_seqs"] >= asked.concurrency
        assert option.settings.device_count == option.offer.gpu_count


@settings(max_examples=40, deadline=None)
@given(questions, st.sampled_from([each for each in INSTANCES if each.gpu.name != "T4"]))
def test_the_short_cuts_lose_no_fit(asked, offer):
    every = (
        try_settings(asked, offer, common.replace(**layout, **batch))
        for common in search._precisions(asked, offer)
        for layout in search._layouts(asked, offer.gpu_count)
        for batch in asked.planner.batch_limits(asked.demand, only_smallest=False)
    )
    assert search.fit(asked, offer).fits == any(each.fits for each in every)


def test_what_fits_only_as_predicted_is_no_option():
    miss = on("l4", 1, question(context=131_072))
    assert miss.longest_context < miss.expected_context
    assert not on("l4", 1, question(context=miss.expected_context)).fits
    assert on("l4", 1, question(context=miss.longest_context)).fits


def test_a_start_of_tgi_that_may_fail_is_no_option():
    asked = question("Qwen/Qwen3-8B", 8000, request={"engine": "tgi"})
    assert on("l4", 1, asked).risk is RiskKind.MAY_NOT_START
    for option in make_plan(asked, INSTANCES).options:
        assert option.prediction.risk(RiskKind.MAY_NOT_START) is None


def test_a_tight_warm_up_gets_room_unless_the_utilization_is_given():
    request = {"engine_version": "0.11.0", "settings": {"dtype": "float16"}}
    asked = question("Qwen/Qwen3-8B", request=request)
    trial = on("t4", 2, asked)
    assert trial.fits
    assert trial.settings.gpu_memory_utilization < 0.9
    assert "warm-up" in on("t4", 2, asked.with_settings(gpu_memory_utilization=0.9)).why_not


def test_fp16_is_suggested_only_where_vllm_takes_it():
    assert "--dtype float16" in on("t4", 8, question()).why_not
    assert "refuses FP16" in on("t4", 8, question("google/gemma-3-27b-it")).why_not


@pytest.mark.parametrize(("version", "layout"), [("0.35.0", (4, 2, None)), ("0.8.5", (4, None, 2))])
def test_heads_that_tensor_parallelism_cannot_split_get_another_layout(version, layout):
    asked = question("Qwen/Qwen2.5-7B-Instruct", request={"engine_version": version})
    chosen = on("l4", 8, asked).settings.given()
    assert tuple(chosen.get(f"{n}_parallel_size") for n in ("tensor", "data", "pipeline")) == layout


def test_pipeline_stages_are_offered_only_where_nothing_else_fits():
    asked = question("deepseek-ai/DeepSeek-R1", 32_768, 64)
    options = make_plan(asked, INSTANCES, with_rules=False).options
    assert [each for each in options if each.settings.pipeline_parallel_size] == []
    assert options[0].settings.enable_expert_parallel
    odd = make_plan(question(LLAMA_70B), [Offer(find_gpu("h100"), 3)], with_rules=False)
    assert odd.options[0].settings.pipeline_parallel_size == 3


@pytest.mark.parametrize(
    ("version", "share"), [("0.19.0", 0.9), ("0.29.0", 0.92), ("0.35.0", None)]
)
def test_the_utilization_is_the_releases_default(version, share):
    chosen = on("h100", 1, question(request={"engine_version": version}))
    assert chosen.settings.gpu_memory_utilization == share


def test_replicas_share_the_requests_and_are_priced_together():
    offers = offers_for((), ["g6e.xlarge", "p5.48xlarge"], ())[0]
    alone = make_plan(question(concurrency=64), offers, with_rules=False)
    best = make_plan(question(concurrency=64, max_replicas=8), offers, with_rules=False).options[0]
    each = int(on("l40s", 1, question()).requests)
    assert (best.offer.replicas, best.requests) == (-(-64 // each), -(-64 // each) * each)
    assert best.offer.usd_per_hour == pytest.approx(best.offer.replicas * offers[0].usd_per_hour)
    assert (alone.options[0].offer.instance, alone.with_replicas) == ("p5.48xlarge", best)


def test_typical_requests_need_less_but_one_of_full_length_must_fit():
    assert not on("l40s", 1, question(concurrency=100)).fits
    assert on("l40s", 1, question(concurrency=100, typical_length=1024)).fits
    assert not on("l4", 1, question(context=128_000, typical_length=1024)).fits


@pytest.mark.parametrize(
    ("gpu", "request_", "why_not"),
    [
        ("t4", {}, "no BF16"),
        ("v100-32gb", {"engine_version": "0.10.0"}, "no BF16"),
        ("v100-32gb", {"settings": {"dtype": "float16"}}, "CUDA 13"),
        ("b200", {"engine": "tgi"}, "not built for"),
        ("t4", {"settings": {"dtype": "float16"}}, None),
    ],
)
def test_compute_capability(gpu, request_, why_not):
    found = on(gpu, 4, question(request=request_)).why_not
    assert why_not in found if why_not else found is None


def test_precision_is_given_up_only_where_allowed_and_needed():
    def narrowed(gpu, count, **allowed):
        trial = on(gpu, count, question(LLAMA_70B, 128_000, request=fixed, **allowed))
        return trial.fits and (trial.settings.kv_cache_dtype, trial.settings.quantization)

    fixed = {"settings": {"gpu_memory_utilization": 0.9}}
    both = {"allows_fp8_kv": True, "allows_quantized": True}
    assert narrowed("h200", 2, **both) == (None, None)
    assert narrowed("h100 nvl", 2, **both) == ("fp8", None)
    assert narrowed("h100", 2, **both) == (None, "fp8")
    assert narrowed("h100", 2) is False


def test_the_roofline_by_hand():
    """Llama-3.1-8B: 32 layers of 218,103,808 weights, 32 heads and 8 KV heads of 128."""
    layers, head, context, batch = 32 * 218_103_808, 128_256 * 4096, 100_000, 2
    bounds = bounds_of(question().model, find_gpu("h100"), Settings(), "bfloat16", context, batch)
    attention = 32 * 32 * 128 * 4 * context**2 / 2
    step_bytes = 2 * (layers + head) + batch * context * 131_072
    assert bounds.min_first_token_s == pytest.approx((2 * layers * context + attention) / 989e12)
    assert bounds.max_tokens_per_s == pytest.approx(3350e9 / step_bytes)
    assert bounds.max_total_tokens_per_s == batch * bounds.max_tokens_per_s


def test_experts_that_a_token_does_not_use_are_not_read():
    speeds = [
        on("h200", 1, question(name)).bounds.max_tokens_per_s
        for name in ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-32B")
    ]
    assert speeds[0] > 7 * speeds[1]


def test_an_unknown_rate_is_never_guessed():
    assert on("a10g", 1, question()).bounds.min_first_token_s is None
    assert on("rtx pro 6000 server", 1, question()).bounds.max_tokens_per_s is None
    assert "unknown" in on("rtx pro 6000 server", 1, question(min_tokens_per_s=1)).why_not


def test_a_least_speed_drops_slow_options_and_says_so():
    plan = make_plan(question(min_tokens_per_s=30), INSTANCES)
    assert plan.options[0].offer.instance == "g5.xlarge"
    assert "at most 18." in next(m.why_not for m in plan.misses if m.offer.instance == "g6.xlarge")


def test_when_nothing_fits_it_says_what_would():
    plan = make_plan(question(LLAMA_70B, 32_000, 4), offers_for(["2xh100"], (), ())[0])
    assert plan.options == []
    assert "With --allow-quantized, it fits 2 × H100 SXM." in plan.remedies
    assert "It fits 4 × H100 SXM." in plan.remedies


def test_a_batch_that_leaves_no_pool_is_answered_with_a_smaller_one():
    asked = question("Qwen/Qwen2.5-7B-Instruct", 512, 3000)
    remedies = make_plan(asked, offers_for((), ["g6.48xlarge"], ())[0]).remedies
    assert any(remedy.startswith("With --concurrency ") for remedy in remedies)

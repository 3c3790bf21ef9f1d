"""Made-up records for tests of the store and the reports."""

from profiler.core.record import Record


def make_record(**fields):
    defaults = {
        "id": "a" * 12,
        "engine": "vllm",
        "engine_version": "0.19.0",
        "model": "org/model",
        "gpu": "NVIDIA L4",
        "settings": {},
        "outcome": "ok",
        "observed": {},
        "predicted": None,
    }
    return Record.model_validate(defaults | fields)


def sized(weights=15, activation=2, non_torch=0.25, budget=40, per_token=2**17, graphs=0, **fields):
    """A start whose pool is what is left of its budget. Sizes are in GiB."""
    parts = {"weights": weights, "activation": activation, "non_torch": non_torch}
    pool = round((budget - sum(parts.values()) - graphs) * 2**30)
    tokens = pool // per_token // 16 * 16
    settings = {"max_model_len": 8192} | fields.pop("settings", {})
    observed = {f"{name}_bytes": round(size * 2**30) for name, size in parts.items()} | {
        "budget_bytes": round(budget * 2**30),
        "kv_cache_bytes": pool,
        "kv_cache_tokens": tokens,
        "max_concurrency": tokens / settings["max_model_len"],
    }
    observed |= fields.pop("observed", {})
    return make_record(settings=settings, observed=observed, **fields)


def store(folder, *records):
    for record in records:
        (folder / record.id).mkdir(parents=True)
        (folder / record.id / "record.json").write_text(record.model_dump_json())
    return folder


def served(workload, used=1, pool=22.75, **fields):
    """One workload's result, at exactly what was predicted. Sizes are in GiB."""
    size = round(min(used, pool) * 2**30)
    is_burst = "command" not in workload
    predicted = {
        "predicted_kv_cache_used_peak_bytes": size,
        "predicted_kv_cache_needed_bytes": round(used * 2**30),
        "predicted_to_exceed_pool": used > pool,
    }
    return {
        "workload": workload,
        "kv_cache_used_peak_bytes": size,
        "peak_kv_usage": min(used / pool, 1),
        "preemptions": 3 * (used > pool),
        **(predicted if is_burst else {}),
    } | fields


def loaded(*results, **fields):
    """A start of `sized` that ran these workloads."""
    failed = next((each for each in results if each.get("outcome", "ok") != "ok"), {})
    own = {
        "workload": results[0]["workload"],
        "workload_result": results[0],
        "workloads": [each["workload"] for each in results],
        "workload_results": results,
        "outcome": failed.get("outcome", "ok"),
        "reason": failed.get("reason"),
    }
    return sized(**own | fields)


def ramp(*concurrencies, gib_per_request=1, **fields):
    return [served({"concurrency": n}, n * gib_per_request, **fields) for n in concurrencies]

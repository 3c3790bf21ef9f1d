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

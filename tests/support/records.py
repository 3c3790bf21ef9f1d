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


def store(folder, *records):
    for record in records:
        (folder / record.id).mkdir(parents=True)
        (folder / record.id / "record.json").write_text(record.model_dump_json())
    return folder

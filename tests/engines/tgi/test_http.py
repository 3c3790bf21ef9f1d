"""Our requests and the stand-in's answers, against TGI's own OpenAPI files."""

import json

import pytest
from jsonschema import Draft4Validator

from profiler.engines.registry import get_engine
from profiler.engines.tgi.http import read_info
from tests.support import tgi_stand_in as server
from tests.support.shared import SHARED, needs_shared

TGI = get_engine("tgi")
RELEASES = ("2.2.0", "3.3.7")


def server_args(release):
    return server.parse_args(release, ["--hostname", "127.0.0.1", "--model-id", "a/b"])


def strict(node):
    """As plain JSON Schema, which has no `nullable`, and with no room for a misspelt field."""
    if not isinstance(node, dict):
        return [strict(each) for each in node] if isinstance(node, list) else node
    schema = {name: strict(value) for name, value in node.items()}
    if node.get("type") == "object" and "properties" in node:
        schema["additionalProperties"] = False
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@needs_shared
@pytest.mark.parametrize("release", RELEASES)
def test_requests_and_answers_keep_to_the_contract(release):
    api = strict(json.loads((SHARED / f"reference/tgi-openapi/v{release}.json").read_text()))

    def faults(part, value):
        (content,) = part["content"].values()
        validator = Draft4Validator(content["schema"] | {"components": api["components"]})
        return [error.message for error in validator.iter_errors(value)]

    args, call = server_args(release), TGI.launcher.completion("a/b", [11, 12, 13], 4)
    assert (
        "get"
        in api["paths"][TGI.launcher.health_path].keys()
        & api["paths"][TGI.reader.metrics_path].keys()
    )
    (document,) = TGI.reader.documents.values()
    info = api["paths"][document.path]["get"]["responses"]["200"]
    assert faults(info, server.info(release, args)) == []
    assert server.REPORTED[release] == api["info"]["version"]

    route = api["paths"][call.path]["post"]
    assert faults(route["requestBody"], call.body) == []
    assert faults(route["requestBody"], call.body | {"parameters": {"ignore_eos": True}})
    events = server.events(release, args, call.body)
    assert [faults(route["responses"]["200"], event) for event in events] == [[]] * 4
    (known_outcome,) = server.events(release, args, TGI.launcher.completion("a/b", [11], 9999).body)
    assert faults(route["responses"]["422"], known_outcome) == []
    assert "error" in call.as_openai_event(known_outcome)


def info_page(release, **changes):
    return json.dumps(server.info(release, server_args(release)) | changes)


def test_only_an_old_info_page_has_the_pool():
    old, new = (read_info(info_page(release)) for release in RELEASES)
    assert old.shared == {"kv_cache_tokens": server.POOL_TOKENS, "max_concurrency": 8}
    assert old.settings == {"max_model_len": 4096, "dtype": "float16"}
    assert (new.shared, new.versions) == ({}, {"tgi": "3.3.6"})


def test_the_batch_limit_of_a_model_without_a_pool_is_not_taken_for_one():
    assert read_info(info_page("2.2.0", max_batch_total_tokens=16_000)).shared == {}


@pytest.mark.parametrize("page", ["<html>", "[]", '{"version": "0.35.0"}'])
def test_another_servers_page_is_refused(page):
    with pytest.raises(ValueError, match=r"Expecting value|no max_total_tokens"):
        read_info(page)


def test_the_metrics_give_the_batch_size_and_no_kv_use():
    page = "tgi_batch_current_max_tokens 900\n# TYPE x gauge\ntgi_batch_current_size 3\n"
    assert (TGI.reader.read_load(page).running, TGI.reader.read_load(page).kv_usage) == (3, None)
    assert TGI.reader.read_load("").running is None

"""Other people's logs and configs, which stay outside the project."""

import json
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"

needs_shared = pytest.mark.skipif(
    not (SHARED / "measurements").is_dir(),
    reason="the published logs and configs are not in ../shared",
)


def published_rows():
    lines = (SHARED / "measurements" / "vllm.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]

"""The figures and examples in the README and docs/ are the product's own."""

import json
import re

import pytest

from profiler.engines.vllm.sizing.constants import CONSTANTS
from profiler.estimate.calibration_file import SHIPPED_PATH
from profiler.reporting.export import Format, render
from profiler.store import read_records
from tests.support.cli import ROOT

PAGES = [ROOT / "README.md", ROOT / "results" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    ("page", "results"), [("README.md", "quickstart"), ("docs/transformers.md", "gpt2-precision")]
)
def test_a_page_shows_the_stored_results(page, results):
    records, _ = read_records([ROOT / "results" / results])
    report = render(records, Format.TABLE, details=page != "README.md").decode()
    shown = re.search(r"```text\n(.*?)```", (ROOT / page).read_text(), re.S)[1]
    assert [part for part in shown.strip().split("\n\n") if part not in report] == []


def test_the_accuracy_page_states_the_shipped_errors():
    page = (ROOT / "docs" / "accuracy.md").read_text()
    for stages in json.loads(SHIPPED_PATH.read_text())["errors"].values():
        cells = (
            f"{stages[name]['median']:.2%} / {stages[name]['p90']:.2%}"
            for name in ("held_out", "after")
        )
        assert f"| {stages['after']['runs']} | {' | '.join(cells)} |" in page


def test_every_constant_is_documented():
    page = (ROOT / "docs" / "constants.md").read_text()
    shipped = (each["name"] for each in json.loads(SHIPPED_PATH.read_text())["constants"])
    names = {*CONSTANTS, *(name.partition(".")[0] for name in shipped)}
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

"""The HTML report in a real browser that has no network."""

from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from profiler.reporting.export import Format, render_sets
from profiler.runner.sources import load_sources
from profiler.store import Found
from tests.support.cli import ROOT
from tests.support.records import loaded, make_record, ramp, served, sized
from tests.support.tools import tool

pytestmark = pytest.mark.slow
DESKTOP, PHONE = 1280, 360
MARKS = ".plot :is(.bars .point path, .scatterlayer .point, .js-line)"


@pytest.fixture(scope="module")
def browser():
    chromium = tool("chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. An error in the console, or a request for anything, fails the test."""
    path, faults = tmp_path / "report.html", []

    def open_report(found, width=DESKTOP, damage=()):
        found = [each if isinstance(each, Found) else Found(each, "") for each in found]
        path.write_bytes(render_sets(found, Format.HTML, damage=damage))
        context = browser.new_context(offline=True, viewport={"width": width, "height": 900})
        page = stack.enter_context(context).new_page()
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda asked: asked.url != path.as_uri() and faults.append(asked.url))
        page.goto(path.as_uri())
        return page

    with ExitStack() as stack:
        yield open_report
    assert faults == []


def stored(name):
    return load_sources([ROOT / "results" / name]).found


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
@pytest.mark.parametrize(
    ("results", "panels"),
    [
        ("upgrade", ["memory", "history", "accuracy", "axes", "timeline", "witnesses"]),
        ("published/vllm.jsonl", ["memory", "history", "accuracy", "axes", "graphs"]),
    ],
)
def test_real_results_are_drawn(show, results, panels, width):
    page = show(stored(results), width)
    assert [key for key in panels if not page.locator(f"#{key} {MARKS}").count()] == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_timeline_has_phases_and_kv_in_use_and_follows_the_choice_of_run(show):
    page = show(stored("upgrade"))
    text = page.inner_text("#timeline")
    assert [name for name in ("load", "workload", "KV in use") if name not in text] == []
    ends = []
    for index in (0, 3):
        page.select_option("#timeline select", index=index)
        ends.append(page.eval_on_selector("#timeline .plot", "plot => plot.data[0].x.at(-1)"))
    durations = [stored("upgrade")[index].record.duration_s for index in (0, 3)]
    assert ends == pytest.approx(durations, abs=0.5)


def traces(page, panel):
    script = "plots => plots.flatMap(plot => plot.data.map(t => [t.name, [t.x, t.y]]))"
    return dict(page.eval_on_selector_all(f"#{panel} .plot", script))


def test_workloads_are_drawn_against_load_and_over_time(show):
    moment = {"kv_usage": 1, "running": 22, "waiting": 10, "preemptions": 3, "prefix_hit_rate": 0.5}
    series = [{"time_s": 0, "kv_usage": 0}, {"time_s": 2} | moment]
    bursts = [*ramp(8, timeline=series[:1]), *ramp(32, 64, timeline=series)]
    hostile = served({"command": ["bench", "<img src=x>"]}, 4, outcome="error", timeline=series)
    page = show([loaded(*bursts), loaded(*ramp(2), hostile, served({"command": "bench"}))], PHONE)
    assert "Preemption begins at 32×(256+16)" in page.inner_text("#findings p")
    assert "All 2 runs started. Of those that started, 1 failed" in page.inner_text("#findings")
    assert traces(page, "load") == {
        "KV used": [[8, 32, 64], [8, 22.75, 22.75]],
        "predicted": [[8, 32, 64], [8, 22.75, 22.75]],
        "KV pool": [[8, 64], [22.75, 22.75]],
        "preemption begins": [[32], [22.75]],
    }
    ends = {name: y[-1] for name, (_, y) in traces(page, "series").items()}
    assert ends == {"KV in use": 1, "running": 22, "waiting": 10, "preemptions": 3, "hit rate": 0.5}
    page.select_option("#load select", index=1)
    bars = {name: x for name, (x, _) in traces(page, "load").items()}
    assert (bars["KV used"], bars["predicted"], bars["failed"]) == ([2, 4, 1], [2, None, None], [4])
    assert "bench <img src=x>" in page.text_content("#load .plot")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE


def test_a_bar_stands_against_the_devices_total(show):
    page = show([sized(gpu_total_bytes=44 * 2**30)])
    bars = page.eval_on_selector("#memory .plot", "plot => plot.data.map(t => [t.name, t.x[0]])")
    parts = {"weights": 15, "activation": 2, "non-torch": 0.25, "KV pool": 22.75}
    assert dict(bars) == parts | {"device total": 44}


def test_the_table_sorts_by_size_pages_and_filters(show):
    records = [sized(activation=n / 8, settings={"max_num_seqs": n}) for n in range(1, 51)]
    page = show([make_record(outcome="oom_load"), *records])

    def column():
        return page.locator("#runs tbody td:nth-child(8)").all_inner_texts()

    page.click("#runs th:has-text('activation')")
    assert column()[6:9] == ["896.0 MiB", "1.00 GiB", "1.12 GiB"]
    page.click("#runs th:has-text('activation')")
    page.click("#runs [aria-label='Next page']")
    assert column()[0] == "3.75 GiB"
    page.fill("#runs input", "oom_load")
    assert column() == ["-"]


def test_with_only_a_failed_start_the_panels_say_why_they_are_left_out(show):
    diagnosis = {"summary": "It is 2 GiB short.", "remedies": [{"text": "Use two GPUs."}]}
    page = show([make_record(outcome="oom_load", diagnosis=diagnosis)], damage=["x is damaged"])
    assert "It is 2 GiB short." in page.inner_text("#findings")
    assert "Try: Use two GPUs." in page.inner_text("#failures")
    assert "No run has samples" in page.inner_text("#left-out")
    assert "x is damaged" in page.inner_text("#damage")


def test_text_from_a_scenario_or_a_log_stays_text(show):
    hostile = '</script><!--<img src=x><a href="https://x.test">a</a><b>%{x}&amp;'
    records = [
        sized(
            model=hostile + name, engine_version=version, settings={"revision": hostile + version}
        )
        for name in "ab"
        for version in ("0.19.0", "0.20.0")
    ]
    records += [each.model_copy(update={"engine_version": hostile}) for each in records]
    page = show([*records, make_record(outcome="error", reason=hostile, warnings=[hostile])])
    assert page.locator("img, main a, h1 *, .plot tspan[style*=bold]").count() == 0
    for place in ("#failures", "#runs", "#remarks", "#memory .plot", "#history .plot"):
        assert "</script><!--<img" in page.text_content(place)


def test_the_filter_finds_plain_numbers_and_defaults_and_printing_has_every_row(show):
    ranks = [{"tensor_parallel_size": n} for n in range(2, 31)]
    page = show([sized(activation=3), *(sized(settings=each) for each in ranks)])
    for typed in ("tensor_parallel_size=1", "178176"):
        page.fill("#runs input", typed)
        assert page.locator("#runs tbody td:first-child").all_inner_texts() == ["1"]
    page.fill("#runs input", "")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#runs tbody tr").count() == 30


def test_charts_are_drawn_in_a_frame_that_was_hidden(show, browser, tmp_path):
    show([sized()])
    (tmp_path / "outer.html").write_text('<iframe hidden width="800" src="report.html"></iframe>')
    with browser.new_page() as page:
        page.goto((tmp_path / "outer.html").as_uri())
        page.eval_on_selector("iframe", "frame => frame.hidden = false")
        page.frame_locator("iframe").locator("#memory .bartext", has_text="22.8").wait_for()
        assert page.frames[1].locator(f"#memory {MARKS}").count() == 4

"""Renew docs/report.png: the top of the HTML report on the published starts of Qwen3-14B."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 1200


def main() -> None:
    lines = (ROOT / "results" / "published" / "vllm.jsonl").read_text().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        rows, report = Path(folder, "rows.jsonl"), Path(folder, "report.html")
        rows.write_text("".join(line for line in lines if '"llmdver-' in line))
        command = [sys.executable, "-m", "profiler", "report", str(rows), "--out", str(report)]
        subprocess.run(command, check=True)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, offline=True)
        page.goto(report.as_uri())
        height = page.eval_on_selector("#accuracy", "panel => panel.offsetTop")
        page.set_viewport_size({"width": WIDTH, "height": height})
        page.screenshot(path=ROOT / "docs" / "report.png")


if __name__ == "__main__":
    main()

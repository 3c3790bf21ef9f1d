"""A report in each of its formats."""

import io
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from profiler.reporting.layout import Section, to_markdown, to_text
from profiler.reporting.text import spreadsheet_safe

if TYPE_CHECKING:
    from profiler.core.record import Record
    from profiler.store import Found


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"
    HTML = "html"

    @classmethod
    def of_file(cls, path: Path) -> "Format | None":
        suffix = path.suffix.lower().removeprefix(".")
        name = {"md": "markdown", "txt": "table", "htm": "html"}.get(suffix, suffix)
        return next((each for each in cls if each == name), None)

    @property
    def holds_a_frame(self) -> bool:
        return self in (Format.CSV, Format.JSON, Format.PARQUET)


class GateFormat(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    JSON = "json"
    JUNIT = "junit"
    BENCHER = "bencher"
    GITHUB_ACTION_BENCHMARK = "github-action-benchmark"

    @classmethod
    def of_file(cls, path: Path) -> "GateFormat | None":
        formats = {".md": cls.MARKDOWN, ".xml": cls.JUNIT, ".json": cls.JSON, ".jsonl": cls.JSON}
        return formats.get(path.suffix.lower())


def render(
    records: "Sequence[Record]",
    form: Format,
    width: int = 80,
    details: bool = True,
    rules: bool = True,
) -> bytes:
    from profiler.store import Found

    return render_sets(
        [Found(record, "") for record in records], form, width, details=details, rules=rules
    )


def table_sections(
    found: "Sequence[Found]", history_order: str | None, details: bool, rules: bool
) -> list[Section]:
    from profiler.reporting.history import history_sections
    from profiler.reporting.sections import report_sections
    from profiler.reporting.summary import summary_sections

    if not details:
        return summary_sections(found, history_order, rules)
    records = [each.record for each in found]
    return [*report_sections(records, rules), *history_sections(found, history_order)]


def render_sets(
    found: "Sequence[Found]",
    form: Format,
    width: int = 80,
    history_order: str | None = None,
    damage: Sequence[str] = (),
    by_workload: bool = False,
    details: bool = True,
    rules: bool = True,
) -> bytes:
    """With `by_workload`, the formats that hold a frame have a row for each workload."""
    # pandas takes half a second to import, which `--help` and `--json` should not pay.
    from profiler.reporting.frame import run_frame, workload_frame

    records = [each.record for each in found]
    frame_of = workload_frame if by_workload else run_frame
    match form:
        case Format.TABLE:
            return to_text(table_sections(found, history_order, details, rules), width).encode()
        case Format.MARKDOWN:
            return to_markdown(table_sections(found, history_order, True, True)).encode()
        case Format.HTML:
            from profiler.reporting.html.page import html_report

            return html_report(found, history_order, damage).encode()
        case Format.CSV:
            frame = frame_of(records)
            for name in list(map(str, frame.select_dtypes("string"))):
                frame[name] = frame[name].map(spreadsheet_safe, na_action="ignore")
            return frame.to_csv(index=False).encode()
        case Format.JSON:
            rows = frame_of(records).to_json(orient="records", date_format="iso", indent=2)
            return f"{rows}\n".encode()
        case Format.PARQUET:
            buffer = io.BytesIO()
            frame_of(records).to_parquet(buffer, index=False)
            return buffer.getvalue()

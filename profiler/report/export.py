"""A report in each of its formats."""

import io
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from profiler.report.layout import to_markdown, to_text
from profiler.report.text import spreadsheet_safe

if TYPE_CHECKING:
    from profiler.core.record import Record


class Format(StrEnum):
    TABLE = "table"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"

    @classmethod
    def of_file(cls, path: Path) -> "Format | None":
        suffix = path.suffix.lower().removeprefix(".")
        name = {"md": "markdown", "txt": "table"}.get(suffix, suffix)
        return next((each for each in cls if each == name), None)


def render(records: "Sequence[Record]", form: Format, width: int = 80) -> bytes:
    # pandas takes half a second to import, which `--help` and `--json` should not pay.
    from profiler.report.frame import run_frame
    from profiler.report.sections import report_sections

    match form:
        case Format.TABLE:
            return to_text(report_sections(records), width).encode()
        case Format.MARKDOWN:
            return to_markdown(report_sections(records)).encode()
        case Format.CSV:
            frame = run_frame(records)
            for name in list(map(str, frame.select_dtypes("string"))):
                frame[name] = frame[name].map(spreadsheet_safe, na_action="ignore")
            return frame.to_csv(index=False).encode()
        case Format.JSON:
            rows = run_frame(records).to_json(orient="records", date_format="iso", indent=2)
            return f"{rows}\n".encode()
        case Format.PARQUET:
            buffer = io.BytesIO()
            run_frame(records).to_parquet(buffer, index=False)
            return buffer.getvalue()

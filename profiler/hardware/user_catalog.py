"""The user's own GPUs, instances and prices, from a CSV file."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from profiler.core.errors import InputError, sentence
from profiler.core.files import decode_text
from profiler.core.units import GIB, format_bytes
from profiler.hardware.gpus import Gpu, catalogue
from profiler.hardware.offers import MOST_GPUS, Hardware, Offer, plain_name

_RANGES = {
    "gpu_count": (1, MOST_GPUS),
    "usd_per_hour": (0, 999),
    "memory_gib": (1, 999),
    "compute_capability": (3, 30),
    "bandwidth_gb_s": (50, 49_999),
    "bf16_tflops": (20, 19_999),
    "fp16_tflops": (20, 19_999),
}
"""Outside these, a figure is in another unit. They leave `1,555` just one reading."""
_GPU_COLUMNS = ("memory_gib", "compute_capability", "bandwidth_gb_s", "bf16_tflops", "fp16_tflops")
_COLUMNS = ("instance", "gpu", "price_date", *_RANGES)
_ALIASES = {
    "name": "gpu",
    "gpu_name": "gpu",
    "instance_type": "instance",
    "gpus": "gpu_count",
    "price": "usd_per_hour",
    "usd_hour": "usd_per_hour",
    "date": "price_date",
    "cuda_total_gib": "memory_gib",
    "cuda_total_gib_min": "memory_gib",
    "least_cuda_total_gib": "memory_gib",
    "dense_bf16_tflops": "bf16_tflops",
    "dense_fp16_tflops": "fp16_tflops",
}
_THOUSANDS_OF_DOLLARS = re.compile(r"(US)?\$ ?[1-9]\d{0,2},\d{3}")
_MOST_FAULTS = 20
_DELIMITERS = ",;\t|"
_LARGEST_FILE = 2**24
_GROUPED = re.compile(r"\d{1,3}([.,'’ ])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", re.ASCII)  # noqa: RUF001
_PLAIN = re.compile(r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d\d?)?", re.ASCII)
_Row = dict[str, Any]


def with_own(hardware: Hardware, path: Path) -> tuple[Hardware, list[str]]:
    """The hardware with the file's on top, and remarks on what may surprise its author."""
    (line, header), *body = _read_sheet(path)
    columns = [_column(each) for each in header]
    if foreign := next(filter(_names_another_currency, header), None):
        raise InputError(f"{path}:{line}: '{foreign}' is not in dollars. Convert it to USD.")
    _check_header(columns, f"{path}:{line}")
    if not body:
        raise InputError(f"{path} has a header, but no rows.")
    faults: dict[int, str] = {}
    rows = {}
    for line, cells in body:
        try:
            rows[line] = _row(columns, cells)
        except ValueError as error:
            faults[line] = str(error)
    before = hardware
    seen: dict[tuple[str, ...], object] = {}
    for add in (_with_gpu, _with_instance):  # an instance may stand above its GPU's row
        for line, row in rows.items():
            try:
                hardware = hardware if line in faults else add(hardware, row, seen)
            except (ValueError, InputError) as error:
                faults[line] = str(error)
    if faults:
        named = [f"{path}:{line}: {sentence(faults[line])}" for line in sorted(faults)]
        raise InputError("\n".join(named[:_MOST_FAULTS]))
    current = [each._replace(gpu=hardware.gpu_named(each.gpu.name)) for each in hardware.instances]
    hardware = hardware._replace(instances=current)
    unread = [text for text, name in zip(header, columns, strict=True) if name not in _COLUMNS]
    return hardware, list(_remarks(before, hardware, list(filter(None, unread))))


def _remarks(before: Hardware, after: Hardware, unread: list[str]) -> Iterator[str]:
    if unread:
        yield f"these columns were not read: {', '.join(unread)}."
    sizes = {each.gpu.name: each.gpu.total_bytes for each in before.instances}
    for gpu in (each for each in after.own_gpus if each not in before.own_gpus):
        size, old_size = gpu.total_bytes, sizes.get(gpu.name, gpu.total_bytes)
        if size != old_size:
            yield (
                f"every instance with {gpu.name} now has {format_bytes(size)} a GPU, "
                f"in place of {format_bytes(old_size)}."
            )
        elif size and not size % GIB:
            yield (
                f"{size // GIB} GiB for {gpu.name} looks like its marketed size. CUDA sees less, "
                "so give what torch.cuda.mem_get_info() reports."
            )


def _names_another_currency(heading: str) -> bool:
    return any(unicodedata.category(sign) == "Sc" and sign != "$" for sign in heading)


def _column(heading: str) -> str:
    name = re.sub("[^a-z0-9]+", "_", heading.lower()).strip("_")
    return _ALIASES.get(name, name)


def _check_header(columns: list[str], where: str) -> None:
    if not {"instance", "gpu"} & set(columns):
        known = ", ".join(_COLUMNS)
        raise InputError(f"{where}: the header needs instance or gpu. It may have {known}.")
    absent = [name for name in _COLUMNS if name not in columns]
    for name in columns:
        if name in _COLUMNS and columns.count(name) > 1:
            raise InputError(f"{where}: there are two columns for {name}. Keep one.")
        if name not in _COLUMNS and (near := get_close_matches(name, absent, 1, 0.8)):
            raise InputError(f"{where}: unknown column '{name}'. Did you mean '{near[0]}'?")


def _row(columns: list[str], cells: list[str]) -> _Row:
    if len(cells) != len(columns):
        raise ValueError(
            f"it has {len(cells)} cells, and the header {len(columns)}. Leave unknown cells empty, "
            "and put quotes around a number with a comma"
        )
    row = dict(_values(columns, cells))
    if "instance" not in row and not ("gpu" in row and row.keys() & set(_GPU_COLUMNS)):
        raise ValueError("it names no instance, and describes no GPU")
    if "instance" not in row and row.keys() & {"usd_per_hour", "gpu_count"}:
        raise ValueError("a price or a count needs an instance. Give the machine a name")
    return row


def _values(columns: list[str], cells: list[str]) -> Iterator[tuple[str, object]]:
    for name, text in zip(columns, cells, strict=False):
        if text and name in _RANGES:
            least, most = _RANGES[name]
            bare = re.sub(r"^(US)?\$ ?| ?(\$|USD)$", "", text) if name == "usd_per_hour" else text
            try:
                number = _parse_number(bare, 1000 if _THOUSANDS_OF_DOLLARS.match(text) else least)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if not least <= number <= most or (name == "gpu_count" and number % 1):
                raise ValueError(f"{name}: expected {least:,} to {most:,}, got {text}")
            yield name, number
        elif text and name in _COLUMNS:
            yield name, text


def _with_gpu(hardware: Hardware, row: _Row, seen: dict[tuple[str, ...], object]) -> Hardware:
    figures = {name: row[name] for name in _GPU_COLUMNS if name in row}
    if not figures:
        return hardware
    if "gpu" not in row:
        raise ValueError("its GPU's figures need the GPU's name")
    key = plain_name(row["gpu"])
    for name, value in figures.items():
        if seen.setdefault((name, key), value) != value:
            raise ValueError(f"an earlier row gives {row['gpu']} another {name}")
    gpu = _known_gpu(hardware, row["gpu"]) or Gpu(row["gpu"], 0)
    if memory := figures.pop("memory_gib", None):
        if gpu.marketed_gb and memory >= gpu.marketed_gb:
            raise ValueError(
                f"CUDA sees less than {gpu.marketed_gb} GiB of one {gpu.name}, and memory_gib is "
                f"{memory:g}. Correct it, leave it empty, or give this GPU another name"
            )
        gpu = gpu._replace(total_bytes=round(memory * GIB), total_spread_bytes=0)
    if not gpu.total_bytes and gpu not in catalogue():
        raise ValueError(f"{row['gpu']} needs memory_gib, the total that CUDA sees")
    others = (each for each in hardware.own_gpus if each.name != gpu.name)
    return hardware._replace(own_gpus=[*others, gpu._replace(**figures)])


def _known_gpu(hardware: Hardware, name: str) -> Gpu | None:
    listed = (each for each in catalogue() if plain_name(each.name) == plain_name(name))
    try:
        return hardware.gpu_named(name)
    except InputError:
        return next(listed, None)


def _with_instance(hardware: Hardware, row: _Row, seen: dict[tuple[str, ...], object]) -> Hardware:
    if "instance" not in row:
        return hardware
    key = row["instance"].lower()
    if seen.setdefault(("instance", key), row) is not row:
        raise ValueError(f"an earlier row has {row['instance']} too. Keep one")
    instances = {(each.instance or "").lower(): each for each in hardware.instances}
    offer = instances.get(key)
    if offer is None:
        if not {"gpu", "gpu_count"} <= row.keys():
            raise ValueError(f"{row['instance']} is new, and needs gpu and gpu_count")
        offer = Offer(hardware.gpu_named(row["gpu"]), 0, row["instance"])
    offer = offer._replace(
        gpu=hardware.gpu_named(row["gpu"]) if "gpu" in row else offer.gpu,
        gpu_count=int(row.get("gpu_count", offer.gpu_count)),
    )
    if "usd_per_hour" in row:
        price = {"usd_per_hour": row["usd_per_hour"], "price_date": row.get("price_date")}
        offer = offer._replace(**price, has_ec2_price=False)
    return hardware._replace(instances=list((instances | {key: offer}).values()))


def _read_sheet(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank or a comment, with its line. The first is the header."""
    lines = io.StringIO(_text(path), newline=None).readlines()
    content = [n for n, line in enumerate(lines) if line.strip().strip(_DELIMITERS + '" ')]
    content = [n for n in content if not lines[n].lstrip('" ').lower().startswith(("#", "sep="))]
    if not content:
        raise InputError(f"{path} is empty. It needs a header, and a row for each GPU or instance.")
    first = content[0]
    delimiter = max(_DELIMITERS, key=lines[first].count)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [" ".join(cell.split()) for cell in cells]
            if any(cells) and not cells[0].startswith("#"):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}:{first + reader.line_num}: {error}. Check the quotes.") from error


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or len(data) > _LARGEST_FILE:
        raise InputError(f"{path} is a workbook, or too large. Save the one sheet as CSV.")
    return decode_text(data)[0]


def _parse_number(text: str, least: float = 0) -> float:
    """Read `1.5`, `1,5`, `1,234.5` or `1.234,5`. Raises ValueError.

    `1,555` is a fraction unless that would put it below `least`, and then it has a thousands mark.
    """
    if _PLAIN.fullmatch(text) and (number := float(text.replace(",", "."))) >= least:
        return number
    if grouped := _GROUPED.fullmatch(text):
        return float(text.replace(grouped[1], "").replace(",", "."))
    if _PLAIN.fullmatch(text):
        return number
    raise ValueError(f"expected a number, got {text[:40]!r}")

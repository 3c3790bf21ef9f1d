"""What `attach` saw of running servers."""

from collections.abc import Sequence

from profiler.core.record import Record
from profiler.core.units import format_bytes
from profiler.core.watch import Moment, Watch
from profiler.report.layout import Section
from profiler.report.text import UNKNOWN

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 40


def show_moment(moment: Moment) -> str:
    used = max(filter(None, moment.gpu_bytes), default=None)
    parts = (
        moment.kv_usage is not None and f"KV {moment.kv_usage:.1%} in use",
        moment.running is not None and f"{moment.running} running",
        used and f"GPU memory {format_bytes(used)}",
    )
    return ", ".join(part for part in parts if part) or "no reading"


def watch_section(numbered: Sequence[tuple[int, Record]]) -> Section:
    watched = [(number, record, record.watch) for number, record in numbered if record.watch]
    lines = [
        f"#{number}: KV in use, 0 to {record.peak_kv_usage:.1%}: {_bars(watch)}"
        for number, record, watch in watched
        if record.peak_kv_usage
    ]
    lines += [
        f"#{number}: {total:,} preemptions since the server started: at times its pool is full, "
        "and requests are computed again."
        for number, _, watch in watched
        if (total := (watch.preemptions_before or 0) + (watch.preemptions or 0))
    ]
    return Section(
        "While it was watched",
        header=["#", "time", "KV median", "KV peak", "most running", "preempted"],
        rows=[
            [
                str(number),
                f"{watch.duration_s:,.0f} s",
                *(_show(share, ".1%") for share in (watch.median_kv_usage, record.peak_kv_usage)),
                *(_show(count, ",") for count in (watch.peak_running, watch.preemptions)),
            ]
            for number, record, watch in watched
        ],
        lines=lines,
    )


def _show(value: float | None, pattern: str) -> str:
    return UNKNOWN if value is None else format(value, pattern)


def _bars(watch: Watch) -> str:
    """A dot stands where no reading was had."""
    count = min(len(watch.timeline), _MOST_BARS)
    stretches: list[list[float]] = [[] for _ in range(count)]
    for index, moment in enumerate(watch.timeline):
        if moment.kv_usage is not None:
            stretches[index * count // len(watch.timeline)].append(moment.kv_usage)
    peak = max(max(each, default=0) for each in stretches) or 1
    top = len(_BARS) - 1
    return "".join(_BARS[round(max(each) / peak * top)] if each else "." for each in stretches)

"""The workloads of each run: where preemption begins, and their tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from profiler.core.figures import Outcome
from profiler.core.record import Record, WorkloadResult
from profiler.core.workload import AnyWorkload, Workload
from profiler.reporting.labels import Labels
from profiler.reporting.layout import Section
from profiler.reporting.text import numbered_remarks, show_number, show_seconds, show_size

NOTATION = "A burst is written requests×(prompt tokens+output tokens)."
_PARTIAL = "A workload that failed shows what was seen until then, which may be far below its peak."


class Load(NamedTuple):
    """One workload of a run, with its result."""

    position: int
    """In the run's list, from 1."""
    workload: AnyWorkload
    label: str
    result: WorkloadResult


def loads_of(record: Record, labels: Labels) -> list[Load]:
    pairs = enumerate(zip(record.workloads, record.workload_results, strict=False), start=1)
    return [Load(position, each, labels[each], result) for position, (each, result) in pairs]


def lightest_first(loads: Sequence[Load]) -> list[Load]:
    """Bursts are ordered by the tokens that they hold. Commands follow, in the scenario's order."""

    def tokens(load: Load) -> float:
        burst = load.workload
        if not isinstance(burst, Workload):
            return float("inf")
        return sum(map(sum, burst.lengths)) - (burst.concurrency - 1) * burst.shared_prefix_tokens

    return sorted(loads, key=tokens)


def first_preempted(loads: Sequence[Load]) -> Load | None:
    return next(iter(lightest_first([each for each in loads if each.result.preemptions])), None)


def preemption_summary(record: Record, loads: Sequence[Load]) -> str:
    """Where preemption begins, against where the model expects the pool to be full."""
    over = lightest_first([each for each in loads if each.result.predicted_to_exceed_pool])
    expected = over[0] if over else None
    if first := first_preempted(loads):
        sentences = [_where_it_begins(first, expected)]
    else:
        sentences = [*_without_preemption(loads), *_where_the_pool_fills(record, loads, expected)]
    failed = [each for each in loads if each.result.outcome not in (Outcome.OK, Outcome.SKIPPED)]
    if failed:
        load = lightest_first(failed)[0]
        others = f", and {len(failed) - 1} more failed" if len(failed) > 1 else ""
        sentences.append(f"Workload {load.label} ended as {load.result.outcome}{others}.")
    return " ".join(sentences)


def _where_it_begins(first: Load, expected: Load | None) -> str:
    begins = f"Preemption begins at {first.label}"
    if expected and expected.workload == first.workload:
        return f"{begins}, where the pool is predicted to be full."
    if first.result.predicted_to_exceed_pool is False:
        return f"{begins}, although that is predicted to fit."
    if expected:
        return f"{begins}. The pool is predicted to be full from {expected.label}."
    return f"{begins}."


def _without_preemption(loads: Sequence[Load]) -> Iterator[str]:
    served = [each for each in loads if each.result.outcome is Outcome.OK]
    known = [each for each in served if each.result.preemptions is not None]
    if len(known) == len(loads):
        yield "No request was preempted."
    elif known:
        yield f"No request was preempted in {len(known)} of {len(loads)} workloads."
        yield "The rest failed or have no count."
    else:
        yield "Whether requests were preempted is unknown."
    fullest = max(served, key=lambda each: each.result.peak_kv_usage or 0, default=None)
    if fullest and (share := fullest.result.peak_kv_usage):
        waiting = fullest.result.peak_waiting
        queue = f", with up to {waiting:,} waiting" if waiting else ""
        yield f"At most {share:.1%} of the pool was in use, under {fullest.label}{queue}."


def _where_the_pool_fills(
    record: Record, loads: Sequence[Load], expected: Load | None
) -> Iterator[str]:
    if expected:
        yield f"The pool is predicted to be full from {expected.label}."
        return
    pool = record.observed.kv_cache_bytes
    batch_size = record.prediction.settings.get("max_num_seqs") if record.prediction else None
    # Where a workload failed, something other than the pool may be the limit.
    if not (pool and batch_size) or record.outcome is not Outcome.OK:
        return
    for load in reversed(lightest_first(loads)):
        burst, needed = load.workload, load.result.predicted_kv_cache_needed_bytes
        if isinstance(burst, Workload) and needed and _grows_in_proportion(burst, batch_size):
            # The model must not promise more than the measurement allows.
            most = (
                pool * burst.concurrency // max(needed, load.result.kv_cache_used_peak_bytes or 0)
            )
            requests = f"requests like those of {load.label}"
            if most < batch_size:
                yield f"The pool is predicted to hold about {most:,} {requests}."
            else:
                yield f"The pool is predicted to hold a full batch ({batch_size:,}) of {requests}."
            return


def _grows_in_proportion(burst: Workload, batch_size: int) -> bool:
    """Whether twice the requests would take twice the KV cache."""
    is_uniform = len(set(burst.lengths)) == 1 and not burst.shared_prefix_tokens
    return is_uniform and burst.concurrency <= batch_size


def preemption_section(numbered: Sequence[tuple[int, Record]], labels: Labels) -> Section:
    remarks = [
        (number, preemption_summary(record, loads_of(record, labels)))
        for number, record in numbered
        if record.workload_results
    ]
    lines = [text for _, text in remarks] if len(numbered) == 1 else numbered_remarks(remarks)
    return Section("Preemption", lines=lines)


def workload_sections(numbered: Sequence[tuple[int, Record]], labels: Labels) -> list[Section]:
    """Two tables, so that each fits 80 columns."""
    memory, requests, failures = [], [], []
    for number, record in numbered:
        for load in loads_of(record, labels):
            name, result = [str(number), load.label], load.result
            memory.append([*name, *_memory_cells(result)])
            requests.append([*name, *_request_cells(result)])
            if result.outcome is not Outcome.OK:
                reason = f": {result.reason}" if result.reason else "."
                failures.append((number, f"{load.label} ended as {result.outcome}{reason}"))
    bursts = [isinstance(each, Workload) for each in labels]
    return [
        Section(
            "KV cache under each workload (the peak, per device)",
            header=["#", "workload", "KV used", "predicted", "of pool", "preempted"],
            rows=memory,
            lines=[
                *numbered_remarks(failures),
                *([_PARTIAL] if failures else []),
                *([NOTATION] if any(bursts) else []),
                "of pool: the engine's own share, of the blocks that requests can use.",
            ],
            text_columns=frozenset({1}),
        ),
        Section(
            "Requests under each workload",
            header=["#", "workload", "running", "waiting", "hit rate", "latency", "tokens/s"],
            rows=requests,
            lines=[
                "running and waiting: the most at once. hit rate: prompt tokens found in the "
                "prefix cache. latency: the median.",
                *([] if all(bursts) else ["A command's latency and speed are in its own output."]),
            ],
            text_columns=frozenset({1}),
        ),
    ]


def _memory_cells(result: WorkloadResult) -> list[str]:
    return [
        show_size(result.kv_cache_used_peak_bytes),
        show_size(result.predicted_kv_cache_used_peak_bytes),
        show_number(result.peak_kv_usage, ".1%"),
        show_number(result.preemptions),
    ]


def _request_cells(result: WorkloadResult) -> list[str]:
    return [
        show_number(result.peak_running),
        show_number(result.peak_waiting),
        show_number(result.prefix_hit_rate, ".1%"),
        show_seconds(result.median_latency_s),
        show_number(result.output_tokens_per_s, ",.1f"),
    ]

"""Warnings and notes about a run's figures, from what its evidence shows."""

from collections.abc import Iterator, Mapping, Sequence

from profiler.core.build import is_version
from profiler.core.evidence import Evidence, LoadTrace
from profiler.core.figures import Outcome, Phase
from profiler.core.machine import Sampling
from profiler.core.record import WorkloadResult
from profiler.core.workload import Workload
from profiler.store.workloads import COMMAND_LOG


def about_sampling(sampling: Sampling) -> Iterator[str]:
    for error in sampling.errors:
        yield f"Sampling failed in part: {error}"
    for device in sampling.devices:
        if device.shared:
            yield (
                f"Another process was using {device.id}, which changes the engine's budget and "
                f"the samples. {device.sharing_note}"
            )
        if device.released is False:
            yield f"{device.id} did not return to its baseline, which may disturb the next run."
        for error in device.errors:
            yield f"Sampling of {device.id} has gaps, so its peak may be too low: {error}"


def about_restarts(restarts: Sequence[Evidence]) -> Iterator[str]:
    for number, evidence in enumerate(restarts, 1):
        for warning in about_sampling(evidence.sampling) if evidence.sampling else ():
            yield f"In restart {number}: {warning}"


def about_dummy_weights(evidence: Evidence) -> Iterator[str]:
    if evidence.spec.settings.load_format == "dummy":
        yield "The weights are random (dummy), so the real loader's passing peak was not measured."


def about_exclusivity(evidence: Evidence) -> list[str]:
    """These are notes, not warnings, because they apply to every run inside a container."""
    devices = evidence.sampling.devices if evidence.sampling else ()
    return sorted({each.sharing_note for each in devices if each.sharing_note and not each.shared})


def about_the_start(
    evidence: Evidence,
    version: str | None,
    compile_cache: str | None,
    effective: Mapping[str, object],
) -> Iterator[str]:
    spec = evidence.spec
    if version and (expected := evidence.engine_version) and not is_version(expected, version):
        yield f"Version {expected} was expected, but {version} ran."
    if compile_cache and spec.compile_cache not in ("shared", compile_cache):
        yield f"A {spec.compile_cache} compile cache was asked for, but it was {compile_cache}."
    for name in ("cudagraph_mode", "block_size"):
        asked = getattr(evidence.launched_settings, name)
        if asked is not None and effective[name] != asked:
            yield f"The engine changed {name} from {asked} to {effective[name]}."
    was_captured = any(mark.phase is Phase.GRAPH_CAPTURE for mark in evidence.marks)
    if was_captured and evidence.launched_settings.cudagraph_mode == "NONE":
        yield "Graphs were captured despite cudagraph_mode NONE. Use enforce_eager on this engine."
    if "log" in evidence.problems:
        yield evidence.problems["log"]


def about_a_workload(
    load: LoadTrace, result: WorkloadResult, effective: Mapping[str, object]
) -> Iterator[str]:
    if load.before and load.before.requests:
        yield "Requests of the workload before were still running, and count towards its figures."
    if result.outcome is not Outcome.OK:
        return
    if isinstance(result.workload, Workload):
        yield from _about_a_burst(result.workload, load, result, effective)
        return
    if load.reset_error:  # our own prompts differ between workloads, but a command's may not
        yield f"The prefix cache was not reset, so hits may be too high: {load.reset_error}."
    if result.peak_running == 0 and result.prefix_hit_rate is None:
        yield f"No request was seen on the server. See {result.output_dir}/{COMMAND_LOG}."


def _about_a_burst(
    workload: Workload, load: LoadTrace, result: WorkloadResult, effective: Mapping[str, object]
) -> Iterator[str]:
    for exchange, asked in zip(load.exchanges, workload.lengths, strict=True):
        counts = exchange.prompt_tokens, exchange.output_tokens
        if counts != asked:
            yield (
                f"A request of {asked[0]} + {asked[1]} tokens was counted by the "
                f"server as {counts[0]} + {counts[1]}."
            )
            break
    batch = effective.get("max_num_seqs")
    expected = min(workload.concurrency, batch) if isinstance(batch, int) else workload.concurrency
    if (
        result.peak_running is not None
        and result.peak_running < expected
        and not result.preemptions
    ):
        yield (
            f"At most {result.peak_running} of {expected} requests were seen running together. "
            "Either the pool was full, or output_tokens is too low for them to overlap."
        )

"""Says why a start failed and how to fix it. It is pure, and needs no network."""

from collections.abc import Iterator
from contextlib import suppress

from profiler.analysis.diagnose.checks import CorrectedModel, Predictor, correct_model
from profiler.analysis.diagnose.facts import describe_pool, facts_of
from profiler.analysis.diagnose.remedies import (
    SHORTEST_USEFUL_CONTEXT,
    direction,
    remedies_by_figures,
    remedies_by_model,
)
from profiler.architecture import Config
from profiler.core.calibration import Calibration
from profiler.core.diagnosis import Diagnosis, FailureCause, Remedy
from profiler.core.errors import InputError
from profiler.core.figures import Outcome, Phase
from profiler.core.record import Record
from profiler.core.request import Request
from profiler.core.units import format_bytes
from profiler.engines.base.fixes import (
    LATE_FAILURES,
    POOL_FAILURES,
    Facts,
    Fixes,
)
from profiler.engines.registry import get_engine
from profiler.hardware import find_gpu

__all__ = ["diagnose"]

_FAILURES = {
    Outcome.INVALID_SETTINGS: (Phase.STARTUP, "The engine refused its settings"),
    Outcome.INSUFFICIENT_FREE_MEMORY: (Phase.STARTUP, "Less memory was free than the budget"),
    Outcome.OOM_LOAD: (Phase.LOAD, "Memory ran out while the weights were loading"),
    Outcome.OOM_PROFILE: (Phase.PROFILE, "Memory ran out in the trial step that sizes the pool"),
    Outcome.NO_MEMORY_FOR_CACHE: (Phase.KV_ALLOCATION, "Nothing was left for the KV pool"),
    Outcome.KV_CACHE_TOO_SMALL: (Phase.KV_ALLOCATION, "The KV pool is too small"),
    Outcome.OOM_GRAPH_CAPTURE: (Phase.GRAPH_CAPTURE, "Memory ran out in CUDA graph capture"),
    Outcome.OOM_WARMUP: (Phase.WARMUP, "Memory ran out in the warm-up"),
    Outcome.OOM_SERVING: (Phase.WORKLOAD, "Memory ran out under load"),
}
_MORE_HOST_MEMORY = Remedy(text="Free host memory, or raise the container's limit on it.")
_FEWER_COMPILERS = Remedy(
    text="Set MAX_JOBS=4, so that fewer compilers run at once.", env={"MAX_JOBS": "4"}
)
_LARGER_GPU = Remedy(text="Use a GPU with more free memory, or a smaller model.")
_WHOLE_LOG = Remedy(text="Import the whole log, from the server's start to the end of the error.")
_FREED = FailureCause.MEMORY_FREED_DURING_PROFILING
_OTHER_CAUSES: dict[FailureCause | None, tuple[str, tuple[Remedy, ...]]] = {
    FailureCause.HOST_MEMORY: ("The host's memory ran out, not the GPU's.", (_MORE_HOST_MEMORY,)),
    FailureCause.COMPILER_KILLED: (
        "A compiler was killed, as happens when the host's memory (RAM) runs out. Nothing shows a "
        "lack of GPU memory.",
        (_FEWER_COMPILERS, _MORE_HOST_MEMORY),
    ),
    FailureCause.PROCESS_KILLED: (
        "A process of {engine} was killed. The usual cause is a lack of host memory (RAM), and "
        "nothing shows a lack of GPU memory.",
        (Remedy(text="See in dmesg, or in the pod's status, what killed it."), _MORE_HOST_MEMORY),
    ),
    _FREED: (
        "Another process freed memory while {engine} was measuring its own.",
        (Remedy(text="Start again when nothing else starts or stops on the GPU."),),
    ),
}
_PARTS: dict[FailureCause | None, str] = {
    FailureCause.DRAFTER: " in the drafter",
    FailureCause.MEDIA_ENCODER: " in the encoder of images and video",
}
_UNEXPLAINED = {
    Outcome.INCOMPLETE: "The evidence stops before the start ends, and names no failure.",
    Outcome.TIMEOUT: "Time ran out, and nothing shows a lack of memory.",
    Outcome.ERROR: "It ended in an error, and nothing shows a lack of GPU memory.",
}


def diagnose(
    record: Record, request: Request | None, config: Config | None, calibration: Calibration | None
) -> Diagnosis | None:
    """The model is used only if there are both a request and a config."""
    facts = _with_the_gpu(facts_of(record), record.gpu)
    if record.outcome is Outcome.OK:
        summary = describe_pool(record, facts)
        return Diagnosis(summary=summary) if summary else None
    fixes = get_engine(record.engine).fixes
    if record.outcome not in _FAILURES:
        return _without_a_stage(record, facts, fixes)
    stage = _FAILURES[record.outcome][0]
    if record.outcome is Outcome.OOM_WARMUP and record.last_phase is Phase.KV_ALLOCATION:
        stage = Phase.KV_ALLOCATION
    if blocks := facts.details.state_blocks:
        return Diagnosis(
            stage=stage,
            summary=f"Each request of a batch needs a state block, and the pool has {blocks:,}.",
            remedies=(
                Remedy(
                    text=f"Lower max_num_seqs to {blocks}.",
                    settings={"max_num_seqs": blocks},
                    checked_by="figures",
                ),
            ),
        )
    corrected = None
    if request is not None and config is not None:
        corrected = correct_model(Predictor(request, config, calibration, fixes), facts)
    facts = corrected.facts if corrected else facts
    changes = list(remedies_by_model(corrected) if corrected else remedies_by_figures(facts, fixes))
    shortfall, how_much = _shortfall(facts, corrected)
    sentences = [
        f"{_what_happened(facts, fixes, stage)}{how_much}.",
        *_caveats(record, corrected, changes),
    ]
    return Diagnosis(
        stage=stage,
        summary=" ".join(sentences),
        shortfall_bytes=shortfall,
        remedies=_best_first(facts, fixes, corrected, changes),
    )


def _with_the_gpu(facts: Facts, name: str | None) -> Facts:
    with suppress(InputError):
        gpu = find_gpu(name or "", facts.total)
        return facts._replace(total=gpu.total_bytes, capability=gpu.compute_capability)
    return facts


def _without_a_stage(record: Record, facts: Facts, fixes: Fixes) -> Diagnosis | None:
    """For the outcomes that name no stage at which the GPU's memory ran out."""
    cause = facts.details.cause
    if cause in _OTHER_CAUSES:
        summary, advice = _OTHER_CAUSES[cause]
        return Diagnosis(
            stage=Phase.PROFILE if cause is _FREED else record.last_phase,
            summary=summary.format(engine=get_engine(record.engine).title),
            remedies=advice,
        )
    if facts.details.stage_is_unknown:
        aimed = (direction(facts, fixes, each) for each in fixes.for_the_cause(facts))
        return Diagnosis(
            summary=f"GPU memory ran out{_PARTS.get(cause, '')}, and the stage is unknown. What "
            "helps at one stage does harm at another.",
            shortfall_bytes=facts.shortfall,
            remedies=(*_about_others(facts, None), *aimed, _WHOLE_LOG),
        )
    unexplained = _UNEXPLAINED.get(record.outcome)
    return Diagnosis(stage=record.last_phase, summary=unexplained) if unexplained else None


def _what_happened(facts: Facts, fixes: Fixes, stage: Phase) -> str:
    text, length = _FAILURES[facts.outcome][1], facts.settings.get("max_model_len")
    if not facts.accounting.reserves_pool:
        return text.replace("the trial step that sizes the pool", "the first step")
    if facts.outcome is Outcome.KV_CACHE_TOO_SMALL and length:
        return f"{text} for one request of {length:,} tokens"
    if part := _PARTS.get(facts.details.cause):
        text = f"{text},{part}"
    if not fixes.has_pool_in_place(facts):
        is_late = facts.outcome in LATE_FAILURES
        return f"{text}, before the pool took any memory" if is_late else text
    if facts.outcome is Outcome.OOM_WARMUP and stage is Phase.KV_ALLOCATION:
        return "Memory ran out once the pool's size was set"
    return f"{text}, with the pool in place"


def _shortfall(facts: Facts, corrected: CorrectedModel | None) -> tuple[int | None, str]:
    """The bytes, and the end of a sentence that gives them."""
    short = facts.shortfall
    if corrected and facts.outcome in POOL_FAILURES and not facts.request:
        pool = corrected.observed_pool
        if pool is not None and pool < corrected.failed.request:
            short = corrected.failed.request - pool
            return short, f": it is {format_bytes(short)} short of one request"
    is_modelled = facts.outcome not in (Outcome.INVALID_SETTINGS, Outcome.INSUFFICIENT_FREE_MEMORY)
    modelled = -corrected.room_at_failure if corrected and is_modelled else 0
    if modelled > (short or 0) and not (short and facts.outcome in POOL_FAILURES):
        return modelled, f": by the model, it is {format_bytes(modelled)} short"
    if short:
        is_exact = facts.details.budget_bytes or (facts.outcome in POOL_FAILURES and facts.request)
        return short, f": it is {'' if is_exact else 'at least '}{format_bytes(short)} short"
    return None, f": it holds {facts.longest:,}" if facts.longest else ""


def _caveats(
    record: Record, corrected: CorrectedModel | None, changes: list[Remedy]
) -> Iterator[str]:
    if record.outcome in LATE_FAILURES and any(each.checked_by for each in changes):
        yield "What it would have gone on to need is unknown, so the changes add a margin."
    if corrected and _was_unexpected(corrected):
        yield (
            f"The model had expected {format_bytes(corrected.room_at_failure)} to spare, and the "
            "changes allow for that gap."
        )
    touched = {name for each in changes for name in each.settings} | {"max_model_len"}
    if corrected and (assumed := [name for name in record.assumed_settings if name in touched]):
        yield f"Taken at the default, since the evidence does not show it: {', '.join(assumed)}."


def _was_unexpected(corrected: CorrectedModel) -> bool:
    return (
        corrected.facts.outcome is not Outcome.INSUFFICIENT_FREE_MEMORY
        and corrected.room_at_failure > 0
    )


def _best_first(
    facts: Facts, fixes: Fixes, corrected: CorrectedModel | None, changes: list[Remedy]
) -> tuple[Remedy, ...]:
    """What removes the cause, then what is checked, and last a context too short to be of use."""
    if facts.outcome is Outcome.INVALID_SETTINGS:
        return tuple(changes)
    aimed = [direction(facts, fixes, each).settings.keys() for each in fixes.for_the_cause(facts)]
    first = [each for each in changes if any(each.settings.keys() >= keys for keys in aimed)]

    def rank(remedy: Remedy) -> tuple[bool, bool]:
        length = remedy.settings.get("max_model_len")
        is_short = isinstance(length, int) and length < SHORTEST_USEFUL_CONTEXT
        return is_short and not facts.on_cpu, remedy.checked_by is None

    rest = sorted((each for each in changes if each not in first), key=rank)
    from_engine = [Remedy(text=text) for text in fixes.other_advice(facts)]
    if facts.on_cpu:
        return *from_engine, *rest, *([] if corrected else [_MORE_HOST_MEMORY])
    others = list(_about_others(facts, corrected))
    last_resort = [] if changes or others else [_LARGER_GPU]
    if aimed:
        return *others, *first, *from_engine, *rest, *last_resort
    return *others, *rest, *last_resort, *from_engine


def _about_others(facts: Facts, corrected: CorrectedModel | None) -> Iterator[Remedy]:
    if taken := facts.taken_by_others:
        yield Remedy(
            text=f"Free the {format_bytes(taken)} in other use. nvidia-smi shows whether another "
            "process, such as a second server, holds it."
        )
    elif corrected and _was_unexpected(corrected) and not facts.details.cause:
        pool, margin = corrected.observed_pool, facts.safety_margin
        is_pool_short = pool is not None and corrected.failed.pool - pool > 2 * margin
        if is_pool_short or corrected.room_at_failure > 4 * margin:
            yield Remedy(
                text="See with nvidia-smi whether another process uses the GPU. Servers that "
                "share a GPU must start one after another, or each counts the other's memory."
            )

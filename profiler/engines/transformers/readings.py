"""Reads the two sources of a Transformers run: the child's log events and its final answer."""

import json
import re
from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from profiler.core.evidence import Evidence
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.readings import Failure, Readings
from profiler.engines.base.launch import Call
from profiler.engines.base.log_failure import read_failure_details
from profiler.engines.base.reading import Pages, Reader
from profiler.engines.transformers.job import Job, job_of

PROBE_FILE = "probe.json"

_EVENT = "kvscope: "
_MISSING_PACKAGE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")
_OUT_OF_MEMORY = {
    Phase.STARTUP: Outcome.INSUFFICIENT_FREE_MEMORY,
    Phase.LOAD: Outcome.OOM_LOAD,
    Phase.PROFILE: Outcome.OOM_PROFILE,
    Phase.KV_ALLOCATION: Outcome.NO_MEMORY_FOR_CACHE,
    Phase.GRAPH_CAPTURE: Outcome.OOM_GRAPH_CAPTURE,
}
_NEVER_THERE = {
    "kv_cache_blocks": "Transformers does not page its cache",
    "kv_cache_used_peak_bytes": "Transformers reserves no pool: all of its cache is in use",
    "kv_bytes_per_token": "Transformers does not state it; see kv_cache_bytes",
    "cuda_graph_estimate_bytes": "Transformers makes no estimate",
}


class EventReader:
    def __init__(self) -> None:
        self.phase = Phase.STARTUP
        self.readings = Readings()

    def feed(self, line: str) -> bool:
        if missing := _MISSING_PACKAGE.match(line):
            self.readings.failure = Failure(
                Outcome.ERROR,
                f"The engine's Python has no {missing[1]}. Install it there, or set "
                "engine.command to a Python that has it.",
            )
        elif line.startswith(_EVENT):
            try:
                self._take(json.loads(line.removeprefix(_EVENT)))
            except (ValueError, TypeError, LookupError, AttributeError):
                self.readings.warnings.append(f"A line of the log is damaged: {line[:80].strip()}")
        return bool(missing) or line.startswith(_EVENT)

    def _take(self, event: dict[str, Any]) -> None:
        self.readings.versions |= event.get("versions", {})
        if "phase" in event:
            self.phase = Phase(event["phase"])
            self.readings.ranks = [RankFigures.of(event["figures"] | {"rank": 0})]
        if "failure" in event:
            outcomes = {"memory": _OUT_OF_MEMORY[self.phase], "settings": Outcome.INVALID_SETTINGS}
            outcome = outcomes.get(event["failure"], Outcome.ERROR)
            details = read_failure_details(event["message"])
            self.readings.failure = Failure(outcome, event["message"], self.phase, details)


class TransformersReader(Reader):
    metrics_path = "/"
    documents = MappingProxyType({PROBE_FILE: Call("/")})

    def new_log_reader(self) -> EventReader:
        return EventReader()

    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Pages
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        reader = EventReader()
        for line in log:
            reader.feed(line)
        job = job_of(evidence.launched_settings, (), bool(evidence.machine.devices))
        logged = reader.readings
        logged.not_applicable = _not_applicable(evidence, job)
        if PROBE_FILE not in documents:
            problem = evidence.problems.get(PROBE_FILE)
            return {"log": logged}, {"probe": problem} if problem else {}
        try:
            probe = _read_answer(json.loads(documents[PROBE_FILE]), job)
        except (ValueError, TypeError, LookupError) as error:
            return {"log": logged}, {"probe": f"{PROBE_FILE} is unreadable: {error}"}
        logged.ranks = []  # the log only repeats the probe's figures
        logged.not_applicable |= probe.not_applicable
        return {"probe": probe, "log": logged}, {}


def _read_answer(answer: dict[str, Any], job: Job) -> Readings:
    probe = Readings(
        ranks=[RankFigures.of(answer["figures"] | {"rank": 0})],
        shared={"kv_cache_tokens": job.batch * job.length, "max_concurrency": float(job.batch)},
        settings={"dtype": answer["dtype"], "max_num_seqs": job.batch, "max_model_len": job.length},
    )
    if "kv_cache_bytes" not in answer["figures"]:
        reason = "the model returned no cache that could be measured"
        probe.not_applicable = dict.fromkeys(("kv_cache_bytes", "activation_bytes"), reason)
    if cause := answer.get("no_graphs"):
        probe.not_applicable["cuda_graph_bytes"] = "this model's decode step cannot be captured"
        probe.warnings.append(f"No graphs were captured: {cause}")
    return probe


def _not_applicable(evidence: Evidence, job: Job) -> dict[str, str]:
    reasons = dict(_NEVER_THERE)
    if evidence.launched_settings.gpu_memory_utilization is None:
        reasons["budget_bytes"] = "Transformers takes memory as it needs it"
    if evidence.machine.backend == "cpu":
        reasons["cuda_graph_bytes"] = "not applicable: a CPU has no CUDA graphs"
        reasons["non_torch_bytes"] = "on a CPU it cannot be told from Python's own memory"
    elif not job.capture_sizes:
        reasons["cuda_graph_bytes"] = "graphs are off"
    return reasons

"""Reads vLLM's log: its phases, figures and failure."""

import re
from collections import defaultdict

from packaging.version import InvalidVersion, Version

from profiler.core.evidence import Failure, Testimony
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.units import GIB
from profiler.engines.vllm import log_rules
from profiler.engines.vllm.releases import traits_of

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_WORKER = re.compile(
    r"\((?:VllmWorker rank=(?P<rank>\d+)"
    r"|Worker(?:_DP\d+)?(?:_PP(?P<stage>\d+))?(?:_PCP\d+)?(?:_TP(?P<shard>\d+))?)"
)
_PREFIX = re.compile(
    r"(?:\([^()]{1,60} pid=\d+\) ?)*(?:(?P<level>[A-Z]{4,8}) [^\[]{0,30}\[[^]]+\] )?"
)
_EXCEPTION = re.compile(r"(?:[\w.]{0,80}(?:Error|Exception): |\s*Value error, )\S")
_HARMLESS_LEVELS = ("DEBUG", "INFO", "WARNING")
_LONGEST_MESSAGE = 600
_SHARED_FIGURES = ("kv_cache_blocks", "kv_cache_tokens", "max_concurrency")
_COUNT_SETTINGS = ("max_model_len", "max_num_batched_tokens")
_TEXT_SETTINGS = ("dtype", "cudagraph_mode")


class VllmLogReader:
    """Reads the log of one start-up."""

    def __init__(self) -> None:
        self.phase = Phase.STARTUP
        self._facts: dict[str, str] = {}
        self._sizes: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
        """By pipeline stage and rank within it."""
        self._failure: Failure | None = None
        self._last_exception: str | None = None

    def feed(self, line: str) -> bool:
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        understood = False
        for rule in log_rules.RULES:
            at = line.find(rule.keyword)
            if at >= 0 and (match := rule.pattern.match(line, at + len(rule.keyword))):
                self._apply(rule, match, line)
                understood = True
        return self._note_failure(line) or understood

    def _apply(self, rule: log_rules.Rule, match: re.Match[str], line: str) -> None:
        for name, text in match.groupdict().items():
            if text is None:
                continue
            text = text.replace(",", "")
            if not name.endswith("_gib"):
                self._note_fact(name, text)
            elif not (name == "cuda_graph_gib" and self.phase is Phase.PROFILE):
                self._sizes[_worker_of(line)][name.removesuffix("_gib")] = round(float(text) * GIB)
        if rule.states:
            self._note_fact(*rule.states)
        if rule.begins and (not rule.only_in or self.phase in rule.only_in):
            self.phase = rule.begins
            if rule.begins is Phase.IDLE:
                self._failure = None  # whatever went wrong, the server got over it
            self._last_exception = None

    def _note_fact(self, name: str, text: str) -> None:
        earlier = self._facts.get(name)
        if name == "compile_cache" and earlier == "cold":
            return  # a cold start also loads graphs that it has just compiled
        if name in _SHARED_FIGURES and earlier is not None and float(earlier) < float(text):
            return  # old releases print these per rank, and the smallest holds for all
        self._facts[name] = text

    def _note_failure(self, line: str) -> bool:
        prefix = _PREFIX.match(line)
        assert prefix is not None  # every part is optional
        if prefix["level"] in _HARMLESS_LEVELS:
            return False
        message = line[prefix.end() :].rstrip()
        is_exception = _EXCEPTION.match(message) is not None
        if is_exception and not any(text in message for text in log_rules.AFTERMATH):
            self._last_exception = message.strip()[:_LONGEST_MESSAGE]
        if message.startswith("    "):
            return False  # source code in a traceback
        outcome = next((kind for text, kind in log_rules.FAILURES.items() if text in message), None)
        if outcome is None and any(text in message for text in log_rules.OUT_OF_MEMORY):
            outcome = log_rules.OUT_OF_MEMORY_OUTCOMES[self.phase]
        if outcome is not None and self._failure is None:
            self._failure = Failure(outcome, message.strip()[:_LONGEST_MESSAGE])
        return is_exception or outcome is not None

    @property
    def version(self) -> str | None:
        try:
            return Version(self._facts.get("version", "")).public
        except InvalidVersion:
            return None

    def testimony(self, tensor_parallel_size: int) -> Testimony:
        facts = self._facts
        failure = self._failure
        if failure is None and self._last_exception is not None:
            failure = Failure(Outcome.ERROR, self._last_exception)
        return Testimony(
            shared={name: float(facts[name]) for name in _SHARED_FIGURES if name in facts},
            ranks=[
                self._rank_figures(stage * tensor_parallel_size + shard, sizes)
                for (stage, shard), sizes in sorted(self._sizes.items())
            ],
            settings={name: int(facts[name]) for name in _COUNT_SETTINGS if name in facts}
            | {name: facts[name] for name in _TEXT_SETTINGS if name in facts},
            versions={"vllm": self.version} if self.version else {},
            failure=failure,
            compile_cache=facts.get("compile_cache"),
        )

    def _rank_figures(self, rank: int, sizes: dict[str, int]) -> RankFigures:
        weights = sizes.get("weights")
        if self._facts.get("device") == "cpu":
            weights = None  # on a CPU the line gives the growth of the whole process
        non_torch = sizes.get("non_torch")
        if "consumed" in sizes and weights is not None:
            non_torch = sizes["consumed"] - weights
        return RankFigures(
            rank=rank,
            weights_bytes=weights,
            activation_bytes=self._activation(sizes),
            non_torch_bytes=non_torch,
            cuda_graph_bytes=sizes.get("cuda_graph"),
            cuda_graph_estimate_bytes=sizes.get("cuda_graph_estimate"),
            kv_cache_bytes=sizes.get("kv_cache"),
            budget_bytes=sizes.get("budget"),
            context_bytes=sizes["total"] - sizes["free"] if "free" in sizes else None,
        )

    def _activation(self, sizes: dict[str, int]) -> int | None:
        if "final_activation" in sizes:
            return sizes["final_activation"]
        stated = sizes.get("stated_activation")
        if stated is None:
            return sizes.get("activation")
        includes_estimate = "graph_estimate_applied" in self._facts and (
            "consumed" in sizes
            or (self.version and traits_of(self.version).activation_includes_graph_estimate)
        )
        if not includes_estimate:
            return stated
        estimate = sizes.get("cuda_graph_estimate")
        return sizes.get("activation") if estimate is None else stated - estimate


def _worker_of(line: str) -> tuple[int, int]:
    prefixes = list(_WORKER.finditer(line, 0, 200))
    if not prefixes:
        return 0, 0
    worker = prefixes[-1]  # 0.17 puts a bare one first
    return int(worker["stage"] or 0), int(worker["shard"] or worker["rank"] or 0)

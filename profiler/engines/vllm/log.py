"""Reads vLLM's log: its phases, figures and failure."""

import re
from dataclasses import replace
from math import inf, log2
from typing import Any

from packaging.version import InvalidVersion

from profiler.core.build import whole_version
from profiler.core.figures import Outcome, Phase, RankFigures
from profiler.core.readings import Deployment, Engines, Failure, Readings, valid_settings
from profiler.core.units import GIB
from profiler.core.value_types import read_version
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep
from profiler.engines.base.log_lines import LogLine
from profiler.engines.base.log_parser import LogParser
from profiler.engines.vllm import log_arguments as arguments
from profiler.engines.vllm.log_engines import COUNTS, LoggedEngines
from profiler.engines.vllm.log_ranks import Layout, Workers, engine_of, rank_figures
from profiler.engines.vllm.log_rules import LOG_FORMAT
from profiler.engines.vllm.releases import traits_of

_ESTIMATE = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
_SHAPING_SETTINGS = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "tensor_parallel_size",
)
_ALWAYS_ASKED = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "enforce_eager",
    "kv_cache_dtype",
)
_FIGURE_LIKE = re.compile(
    r"(?i)(?:kv.cache|model load|weights? (?:took|take|memory)|graph (?:capturing|memory|pool))"
    r".{0,80}?\d ?(?:Gi?B|MiB)|KV cache size.{0,20}?\d|# \w+ blocks"
)
_NO_FIGURE = re.compile(r"first-capture|Unsloth|Checkpoint size|(?i:cpu|host|offload|lmcache|swap)")
_UNTAGGED_BUILD = (0, 1)
"""The version that a build from a checkout without tags gives itself."""


class VllmLogParser(LogParser):
    def __init__(self, log_format: LogFormat = LOG_FORMAT) -> None:
        super().__init__(log_format)
        self._workers = Workers()
        self._engines = LoggedEngines()
        self._provisional: set[str] = set()
        self._given: dict[str, Any] | None = None
        self._lists_defaults = False
        self._config: dict[str, Any] = {}

    def take(self, entry: LogLine) -> bool:
        if "Received request" in entry.text[:400]:
            return False  # a prompt can hold anything
        if entry.process and entry.process.lower().startswith("apiserver"):
            self.facts["is_server"] = "yes"
        self._engines.note(engine_of(entry.process), {})
        return super().take(entry)

    def may_repeat(self, process: str) -> bool:
        is_shared_name = "Worker" in process and engine_of(process) is None
        return is_shared_name and len(self._engine_numbers) > 1

    @property
    def _engine_numbers(self) -> list[int]:
        return self._engines.in_server(self._given or {}, self._config)

    def _note(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        if rule.step in (StartupStep.ARGUMENTS, StartupStep.ENGINE):
            self._note_object(rule.step, entry.text)
        if "pool_is_final" in stated and "pool_is_final" not in self.facts:
            self._provisional = set(COUNTS)
        sizes = {n.removesuffix("_gib"): _bytes(stated.pop(n)) for n in list(stated) if "_gib" in n}
        if self.phase is Phase.PROFILE and rule.begins is Phase.WARMUP:
            sizes.pop("cuda_graph", None)  # a trial capture
        if "free" in sizes and "less than" not in entry.text:
            sizes["context"] = _bytes(stated["device_total"]) - sizes["free"]
            self.facts["startup_free"] = str(sizes["free"] / GIB)
        for name, size in sizes.items():
            own = self._workers.sizes_of(entry)
            # Engine V0 logs a draft model's weights second, in the same words.
            is_second = name == "weights" and name in own and not rule.is_fallback
            if not is_second and not (rule.is_fallback and self._workers.has(name)):
                own[name] = size
        self._engines.note(engine_of(entry.process), stated)
        super()._note(
            rule, {n: text for n, text in stated.items() if self._should_replace(n, text)}, entry
        )

    def _should_replace(self, name: str, text: str) -> bool:
        earlier = self.facts.get(name)
        if earlier is None or name in self._provisional:
            self._provisional.discard(name)
            return True
        if name in COUNTS:  # old releases print these per rank, and the smallest holds for all
            return float(text.replace(",", "")) < float(earlier)
        # A cold start also loads graphs that it has just compiled.
        return (name, earlier) != ("compile_cache", "cold")

    def _note_object(self, step: StartupStep, text: str) -> None:
        opening = re.search(r"Namespace\(|args: ?\{|with ?config: ?", text)
        fields = arguments.read_fields(text[opening.end() :]) if opening else {}
        fields |= arguments.graph_settings(text)
        if step is StartupStep.ARGUMENTS:
            self._given, self._lists_defaults = fields, "Namespace(" in text
            return
        self._config = fields
        for name in fields.keys() & self.facts.keys():  # the engine's config is the later statement
            del self.facts[name]

    def _resembles_a_figure(self, entry: LogLine) -> bool:
        message = entry.message[:1000]
        is_own = entry.level in ("INFO", None) and self.phase is not Phase.IDLE
        return is_own and bool(_FIGURE_LIKE.search(message)) and not _NO_FIGURE.search(message)

    @property
    def version(self) -> str | None:
        try:
            version = read_version(self.facts.get("version", ""))
        except InvalidVersion:
            return None
        return None if version.release[:2] <= _UNTAGGED_BUILD else whole_version(version)

    @property
    def _device(self) -> str | None:
        """ROCm calls itself cuda in the config."""
        detected = self.facts.get("platform") or self.facts.get("device")
        return detected or str(self._config.get("device_config") or "") or None

    def _settings(self) -> dict[str, Any]:
        rounded = {"gpu_memory_utilization": self.facts.get("rounded_utilization")}
        engines = self._engines.in_deployment(self._given or {}, self._config)
        return (
            valid_settings(rounded)
            | arguments.settings_in(self._given or {})
            | arguments.settings_in(self._config)
            | valid_settings(self.facts)
            | ({"data_parallel_size": engines} if engines > 1 else {})
        )

    def _counts(self, settings: dict[str, Any]) -> dict[str, float]:
        final = (name for name in COUNTS if name in self.facts and name not in self._provisional)
        counts = {name: float(self.facts[name]) for name in final}
        is_one_engine = len(self._engine_numbers) == 1
        blocks = self._number("cpu_blocks") if self._device == "cpu" else None
        if blocks := blocks or (self._number("blocks_of_all_engines") if is_one_engine else None):
            counts.setdefault("kv_cache_blocks", blocks)
        if "is_v0" in self.facts and (size := _v0_block_size(counts, settings)):
            counts.setdefault("kv_cache_tokens", counts["kv_cache_blocks"] * size)
        return counts

    def _estimate_is_added(self) -> bool:
        if self.facts.get(_ESTIMATE) == "0":
            return False
        if self._workers.has("consumed"):
            return _ESTIMATE in self.facts or self._workers.has("cuda_graph_estimate")
        is_added = self.version and traits_of(self.version).activation_includes_graph_estimate
        return bool(is_added) and _ESTIMATE in self.facts

    def _final_failure(self) -> Failure | None:
        failure = self._failure.failure_in(self.phase)
        if failure is None:
            return None
        if free := self.facts.get("startup_free"):
            details = failure.details.model_copy(update={"startup_free_bytes": _bytes(free)})
            failure = replace(failure, details=details)
        if failure.outcome is Outcome.OOM_WARMUP and self._has_started():
            return failure.in_stage(Outcome.OOM_SERVING, Phase.IDLE)
        if "warming up sampler" in failure.message and failure.details.stage_is_unknown:
            return failure.in_stage(Outcome.OOM_WARMUP, Phase.WARMUP)
        return failure

    def _has_started(self) -> bool:
        if self.phase is Phase.IDLE:
            return True
        if "is_server" in self.facts:  # it counts the blocks once its engine is ready
            return "blocks_of_all_engines" in self.facts and not self._failure.failure_in(
                self.phase
            )
        # Engine V0 has nothing left to do after the capture, and early releases log no more.
        return "engine_started" in self.facts or (
            "is_v0" in self.facts and self.phase is Phase.WARMUP
        )

    def _has_provisional_pool(self, settings: dict[str, Any]) -> bool:
        is_extensible = (
            self.version
            and traits_of(self.version).has_extensible_kv_cache
            and self._device != "cpu"
            and settings.get("enable_extensible_kv_cache") is not False
        )
        is_sized = "pool_is_final" in self.facts or "kv_cache_tokens" in self.facts
        return bool(is_extensible) and self._workers.has("kv_cache") and not is_sized

    def _more_warnings(self, settings: dict[str, Any], has_no_pool: bool) -> list[str]:
        warnings = self._warnings()
        if self._has_provisional_pool(settings) and not has_no_pool:
            warnings.append("The KV size is provisional: the log lacks the sizing after warm-up.")
        if "died" in self.facts and self.phase is Phase.IDLE and not self._failure.cause:
            warnings.append("The engine died while serving, and the log blames no lack of memory.")
        return warnings

    def _ranks(self, layout: Layout, engine: int | None, has_pool: bool) -> list[RankFigures]:
        by_rank = self._workers.by_rank(layout, engine)
        if has_pool and self._rounds_a_pool_to_zero(layout):
            by_rank = {rank: _without(sizes, "kv_cache") for rank, sizes in by_rank.items()}
        return [
            rank_figures(rank, sizes, self._device == "cpu", self._estimate_is_added())
            for rank, sizes in sorted(by_rank.items())
        ]

    def _rounds_a_pool_to_zero(self, layout: Layout) -> bool:
        ranks = self._workers.by_rank(layout, None).values()
        return any(sizes.get("kv_cache") == 0 for sizes in ranks)

    def _figures_of_engines(self, layout: Layout, counts: dict[str, float]) -> Readings:
        """`counts` are the smallest that any engine logged. Each rank gets those of its own."""
        numbers, has_pool = self._engine_numbers, any(counts.values())
        smallest = self._engines.smallest(numbers, self._workers.pool_of)
        figures = Readings(
            engines=Engines(len(numbers), layout.size, self._number("blocks_of_all_engines"))
        )
        for position, engine in enumerate(numbers):
            if engine != smallest and engine not in self._engines.counts:
                continue
            own = (counts if engine == smallest else {}) | self._engines.counts.get(engine, {})
            own = {name: count for name, count in own.items() if name in counts}
            ranks = [
                RankFigures.of(each.known() | own | {"rank": position * layout.size + each.rank})
                for each in self._ranks(layout, engine, has_pool) or [RankFigures(rank=0)]
                if each.rank < layout.size
            ]
            figures.ranks += [each for each in ranks if each != RankFigures(rank=each.rank)]
            if engine == smallest and ranks:
                figures.limiting_rank = min(ranks, key=lambda each: each.kv_cache_bytes or inf).rank
        return figures

    def readings(self, tensor_parallel_size: int | None = None) -> Readings:
        settings = self._settings()
        layout = self._workers.layout(
            settings | valid_settings({"tensor_parallel_size": tensor_parallel_size})
        )
        counts = self._counts(settings)
        has_pool = any(counts.values())
        if len(self._engine_numbers) > 1:
            figures = self._figures_of_engines(layout, counts)
        else:
            ranks = self._ranks(layout, self._engine_numbers[0], has_pool)
            figures = Readings(shared=counts, ranks=ranks)
        if has_pool and self._rounds_a_pool_to_zero(layout):
            figures.not_applicable["kv_cache_bytes"] = "the log rounds so small a pool to zero"
        failure = self._final_failure()
        ran_out = failure and failure.outcome in (Outcome.OOM_GRAPH_CAPTURE, Outcome.OOM_WARMUP)
        if has_no_pool := bool(ran_out and self._has_provisional_pool(settings)):
            figures.ranks = [replace(each, kv_cache_bytes=None) for each in figures.ranks]
            figures.not_applicable["kv_cache_bytes"] = "the start ended before it had its pool"
        return replace(
            figures,
            peak_kv_usage=self._peak_kv_usage(),
            settings=settings,
            env={name: value for name, value in self.facts.items() if name.startswith("VLLM_")},
            versions={"vllm": self.version} if self.version else {},
            failure=failure,
            compile_cache=self.facts.get("compile_cache"),
            warnings=self._more_warnings(settings, has_no_pool),
        )

    def deployment(self) -> Deployment:
        given, shown = self._given or {}, self._settings()
        asked = arguments.settings_in(given)
        if self._given is None:
            asked = {name: shown[name] for name in _ALWAYS_ASKED if name in shown}
        if self._given is None or self._lists_defaults:
            asked = arguments.without_defaults(asked)
        flags = arguments.unmodelled_flags(given or self._config, self._lists_defaults or not given)
        # What the arguments leave out has the default of `vllm serve`, or else that of `LLM()`.
        at_default: tuple[str, ...] = _SHAPING_SETTINGS if given else ()
        if "is_server" not in self.facts:
            at_default = tuple(name for name in at_default if name != "max_num_batched_tokens")
        models = (self._config.get("model"), given.get("model_tag"), given.get("model"))
        total = self.facts.get("device_total")
        return Deployment(
            engine="vllm",
            version=self.version,
            model=next(
                (each for each in (*models, self.facts.get("model")) if _is_text(each)), None
            ),
            gpu=self.facts.get("gpu", "").replace("_", " ") or None,
            gpu_total_bytes=_bytes(total) if total and float(total) > 0 else None,
            backend=self._device,
            settings=asked,
            extra_args=tuple(flags),
            assumed=tuple(n for n in _SHAPING_SETTINGS if n not in shown and n not in at_default),
            has_started=self._has_started(),
        )


def _without(sizes: dict[str, int], name: str) -> dict[str, int]:
    return {each: size for each, size in sizes.items() if each != name}


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _bytes(gib: str) -> int:
    return round(float(gib.replace(",", "")) * GIB)


def _v0_block_size(counts: dict[str, float], settings: dict[str, Any]) -> int | None:
    """Engine V0 logs no token count, but its concurrency implies the block size."""
    tokens = counts.get("max_concurrency", 0) * settings.get("max_model_len", 0)
    if tokens > 0 and counts["kv_cache_blocks"] > 0:
        size: int = 2 ** round(log2(tokens / counts["kv_cache_blocks"]))
        return size if abs(size * counts["kv_cache_blocks"] / tokens - 1) < 0.02 else None
    return settings.get("block_size")

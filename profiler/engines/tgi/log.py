"""Reads TGI's log: its phases, pool and failure."""

import re
from dataclasses import replace
from typing import Any

from profiler.core.figures import Outcome, Phase
from profiler.core.readings import Deployment, Failure, Readings, valid_settings
from profiler.engines.base.log_format import LineRule, LogFormat, StartupStep
from profiler.engines.base.log_lines import LogLine
from profiler.engines.base.log_parser import LogParser
from profiler.engines.tgi.flags import QUANTIZATIONS
from profiler.engines.tgi.log_rules import FIRST_RELEASES, LOG_FORMAT

_ARGUMENT = re.compile(
    r'(?<![\w:])(\w{1,40}): ?(?:Some\(\s*)?("[^"]{0,500}"|\[[\d,\s]{0,4000}\]|[\w.-]{1,60})'
)
_LINE_OF_ARGUMENTS = re.compile(r"(?:^|\s{4})(\S[^\n]{0,600}[,(\[])\s*$")
_SECRET_FOLLOWS = re.compile(r"(?:key|token): Some\($")
_MOST_ARGUMENT_LINES = 400
_SETTINGS = {
    "max_total_tokens": "max_model_len",
    "max_batch_prefill_tokens": "max_num_batched_tokens",
    "max_batch_size": "max_num_seqs",
    "cuda_memory_fraction": "gpu_memory_utilization",
    "num_shard": "tensor_parallel_size",
    "cuda_graphs": "cudagraph_capture_sizes",
    "quantize": "quantization",
    "dtype": "dtype",
    "kv_cache_dtype": "kv_cache_dtype",
    "revision": "revision",
}
_VALUES = {
    "Bitsandbytes": "bitsandbytes-8bit",
    "BitsandbytesNf4": "bitsandbytes",
    "BitsandbytesNF4": "bitsandbytes",
    "BitsandbytesFp4": "bitsandbytes-fp4",
    "BitsandbytesFP4": "bitsandbytes-fp4",
    "CompressedTensors": "compressed-tensors",
    "Fp8e4m3fn": "fp8_e4m3",
    "Fp8e5m2": "fp8_e5m2",
}
_STATED_SETTINGS = (
    "max_model_len",
    "max_num_batched_tokens",
    "tensor_parallel_size",
    "block_size",
    "cudagraph_mode",
)
_SHAPING_SETTINGS = (
    "max_model_len",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "tensor_parallel_size",
    "quantization",
)
_LIMIT_WITHOUT_A_POOL = 16000
_POOL_FIGURES = ("kv_cache_bytes", "kv_cache_blocks", "kv_cache_tokens", "max_concurrency")


class TgiLogParser(LogParser):
    def __init__(self, log_format: LogFormat = LOG_FORMAT) -> None:
        super().__init__(log_format)
        self._argument_lines: list[str] = []
        self._is_in_arguments = False

    @property
    def wants_next_line(self) -> bool:
        return self._is_in_arguments

    def take(self, entry: LogLine) -> bool:
        if self._is_in_arguments:
            if (
                entry.text.rstrip().endswith("}")
                or len(self._argument_lines) > _MOST_ARGUMENT_LINES
            ):
                self._is_in_arguments = False
                return True
            if part := _LINE_OF_ARGUMENTS.search(entry.text[-1000:]):
                # What stands between the collector's prefix and the argument is indentation.
                argument = re.split(r"\s{4}", part[1])[-1]
                is_secret = bool(_SECRET_FOLLOWS.search(self._argument_lines[-1]))
                self._argument_lines.append("None," if is_secret else argument)
                return not is_secret
            self._is_in_arguments = entry.level is None and not entry.text.strip()
        return super().take(entry)

    def _note(self, rule: LineRule, stated: dict[str, str], entry: LogLine) -> None:
        if rule.step is StartupStep.ARGUMENTS:
            self._argument_lines = [entry.text.partition("Args")[2]]
            self._is_in_arguments = entry.text.rstrip().endswith("{")
        if "sizes" in stated:
            stated = {"sizes": stated["sizes"].strip("[]").replace(",", " ")}
        super()._note(rule, stated, entry)

    def _arguments(self) -> dict[str, str]:
        found = _ARGUMENT.findall(" ".join(self._argument_lines))
        return {name: value.strip('"') for name, value in found}

    def _asked(self) -> dict[str, Any]:
        given: dict[str, Any] = {
            _SETTINGS[name]: _VALUES.get(value, value)
            for name, value in self._arguments().items()
            if name in _SETTINGS and value != "None"
        }
        sizes = re.findall(r"[1-9]\d*", given.get("cudagraph_capture_sizes", ""))
        if "cudagraph_capture_sizes" in given:
            given |= {"cudagraph_capture_sizes": sizes, "cudagraph_mode": None if sizes else "NONE"}
        settings = valid_settings(given)
        if settings.get("quantization") not in QUANTIZATIONS:  # a broken line, such as "Som"
            settings.pop("quantization", None)
        if settings.get("gpu_memory_utilization") == 1:  # the default
            del settings["gpu_memory_utilization"]
        return settings

    def _settings(self) -> dict[str, Any]:
        stated: dict[str, Any] = {name: self.facts.get(name) for name in _STATED_SETTINGS}
        stated["cudagraph_capture_sizes"] = self.facts.get("sizes", "").split()
        return self._asked() | valid_settings(stated)

    def _has_pool(self) -> bool:
        is_fallback = self._number("kv_cache_tokens") == _LIMIT_WITHOUT_A_POOL
        return "has_pool" not in self.facts and (not is_fallback or "block_size" in self.facts)

    def _counts(self, failure: Failure | None) -> dict[str, float]:
        tokens, size = self._number("kv_cache_tokens"), self._number("block_size")
        if tokens is None and failure and failure.outcome is Outcome.KV_CACHE_TOO_SMALL:
            tokens = self._number("smaller_pool")
        blocks = tokens // size if tokens and size else self._number("first_shard_blocks")
        if (
            tokens is None
            and blocks
            and size
            and self._settings().get("tensor_parallel_size", 1) == 1
        ):
            tokens = blocks * size
        length = self._settings().get("max_model_len")
        counts = {
            "kv_cache_tokens": tokens,
            "kv_cache_blocks": blocks,
            "max_concurrency": round(tokens / length, 2) if tokens and length else None,
        }
        return {name: count for name, count in counts.items() if count is not None}

    def _final_failure(self) -> Failure | None:
        failure = self._failure.failure_in(self.phase)
        # Before any pool exists, the launcher rejects a user's limit in the router's wording.
        if failure and "ArgumentValidation" in failure.message and self.phase is Phase.STARTUP:
            return replace(failure, outcome=Outcome.INVALID_SETTINGS)
        return failure

    def readings(self) -> Readings:
        failure, warnings = self._final_failure(), self._warnings()
        if "lacks_graphs" in self.facts:
            warnings.append("Graph capture failed, and TGI went on without some of its graphs.")
        no_pool = "the model runs without flash attention, so TGI keeps no pool"
        return Readings(
            shared=self._counts(failure) if self._has_pool() else {},
            settings=self._settings(),
            failure=failure,
            not_applicable={} if self._has_pool() else dict.fromkeys(_POOL_FIGURES, no_pool),
            warnings=warnings,
        )

    def deployment(self) -> Deployment:
        arguments, shown = self._arguments(), self._settings()
        given = {name: value for name, value in arguments.items() if value != "None"}
        longest_input = given.get("max_input_tokens") or given.get("max_input_length")
        flags = {
            "--max-input-tokens": longest_input,
            "--speculate": given.get("speculate"),
            "--lora-adapters": given.get("lora_adapters"),
        }
        return Deployment(
            engine="tgi",
            likely_version=next((v for k, v in FIRST_RELEASES.items() if k in arguments), None),
            model=given.get("model_id") or self.facts.get("model"),
            gpu=self.facts.get("gpu", "").upper().replace("-", " ") or None,
            settings=self._asked(),
            extra_args=tuple(
                word for flag, value in flags.items() if value for word in (flag, value)
            ),
            assumed=() if arguments else tuple(n for n in _SHAPING_SETTINGS if n not in shown),
            has_started=self.phase is Phase.IDLE,
        )

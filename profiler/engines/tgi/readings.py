"""Reads the two sources of a TGI run: the log and `/info`."""

from collections.abc import Iterable
from types import MappingProxyType

from profiler.core.evidence import Evidence, LoadReading
from profiler.core.readings import Readings
from profiler.engines.base.launch import Call
from profiler.engines.base.log_parser import RuleBasedReader
from profiler.engines.base.reading import Pages
from profiler.engines.tgi.http import INFO_FILE, STATUS_PAGES, read_info, read_load
from profiler.engines.tgi.log import TgiLogParser
from profiler.engines.tgi.log_rules import LOG_FORMAT

_UNREPORTED = {
    **dict.fromkeys(
        ("weights_bytes", "activation_bytes", "non_torch_bytes", "budget_bytes"),
        "TGI does not report it",
    ),
    **dict.fromkeys(("kv_cache_bytes", "kv_bytes_per_token"), "TGI states its pool in tokens only"),
    "kv_cache_used_peak_bytes": "TGI has no gauge of KV use",
    "cuda_graph_bytes": "TGI does not report it; compare with a run that has cudagraph_mode NONE",
    "cuda_graph_estimate_bytes": "TGI makes no estimate of its graphs",
}


class TgiReader(RuleBasedReader):
    documents = MappingProxyType({INFO_FILE: Call("/info")})
    status_pages = STATUS_PAGES

    def __init__(self) -> None:
        super().__init__(LOG_FORMAT, TgiLogParser)

    def read_load(self, page: str) -> LoadReading:
        return read_load(page)

    def read_sources(
        self, evidence: Evidence, log: Iterable[str], documents: Pages
    ) -> tuple[dict[str, Readings], dict[str, str]]:
        reader = TgiLogParser()
        for line in log:
            reader.feed(line)
        logged = reader.readings()
        logged.not_applicable = _UNREPORTED | logged.not_applicable
        by_source, missing = {"log": logged}, {}
        if INFO_FILE in documents:
            try:
                by_source["info"] = read_info(documents[INFO_FILE], evidence.engine_version)
            except ValueError as error:
                missing["info"] = f"{INFO_FILE} is unreadable: {error}"
            else:
                # Only the log says that there is no pool.
                if "kv_cache_tokens" in logged.not_applicable:
                    by_source["info"].shared = {}
        elif INFO_FILE in evidence.problems:
            missing["info"] = evidence.problems[INFO_FILE]
        return by_source, missing

"""Reads what TGI says of itself."""

from collections.abc import Mapping
from types import MappingProxyType

from profiler.engines.base.launch import Call
from profiler.engines.tgi import metrics, witnesses
from profiler.engines.tgi.log import TgiLogReader


class TgiReader:
    metrics_path = "/metrics"
    documents: Mapping[str, Call] = MappingProxyType({witnesses.INFO_FILE: Call("/info")})
    read_load = staticmethod(metrics.read_load)
    testimonies = staticmethod(witnesses.hear_witnesses)

    def new_log_reader(self) -> TgiLogReader:
        return TgiLogReader()

"""Reads what vLLM says of itself."""

from collections.abc import Mapping
from types import MappingProxyType

from profiler.engines.base.launch import Call
from profiler.engines.vllm import metrics, witnesses
from profiler.engines.vllm.log import VllmLogReader


class VllmReader:
    metrics_path = "/metrics"
    documents: Mapping[str, Call] = MappingProxyType(
        {
            witnesses.PROBE_FILE: Call("/collective_rpc", {"method": "kvscope_probe"}),
            witnesses.METRICS_FILE: Call(metrics_path),
            witnesses.VERSION_FILE: Call("/version"),
        }
    )
    read_load = staticmethod(metrics.read_load)
    testimonies = staticmethod(witnesses.hear_witnesses)

    def new_log_reader(self) -> VllmLogReader:
        return VllmLogReader()

"""Reads what Transformers says of itself."""

from collections.abc import Mapping
from types import MappingProxyType

from profiler.core.evidence import LoadReading
from profiler.engines.base.launch import Call
from profiler.engines.transformers import witnesses


class TransformersReader:
    metrics_path = "/"
    documents: Mapping[str, Call] = MappingProxyType({witnesses.PROBE_FILE: Call("/")})
    testimonies = staticmethod(witnesses.hear_witnesses)

    def new_log_reader(self) -> witnesses.EventReader:
        return witnesses.EventReader()

    def read_load(self, page: str) -> LoadReading:
        return LoadReading()

"""The arguments of vLLM that add ranks, or put them where a run cannot follow them."""

from collections.abc import Iterator, Mapping, Sequence

from profiler.core.errors import InputError, sentence
from profiler.core.settings import Settings
from profiler.core.spec import RunSpec
from profiler.engines.vllm.command_line import values_of

_LOOPBACK = ("127.0.0.1", "localhost")
_OTHER_HOSTS = "belongs to a deployment on several hosts, and kvscope measures one host"
_OWN_BALANCER = "leaves some engines to other servers, and kvscope measures one server"
_OWN_DEVICES = "lets vLLM choose the GPUs, so that kvscope cannot match each rank to its own"

_REFUSED: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "nnodes": (_OTHER_HOSTS, ("1",)),
    "node_rank": (_OTHER_HOSTS, ("0",)),
    "headless": (_OTHER_HOSTS, ()),
    "enable_elastic_ep": (_OWN_DEVICES, ()),
}
"""By argument: the reason, and the values that are harmless."""
_REFUSED_WITH_ENGINES: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "master_addr": (_OTHER_HOSTS, _LOOPBACK),
    "data_parallel_address": (_OTHER_HOSTS, _LOOPBACK),
    "data_parallel_rank": (_OWN_BALANCER, ()),
    "data_parallel_start_rank": (_OWN_BALANCER, ()),
    "data_parallel_external_lb": (_OWN_BALANCER, ()),
    "data_parallel_hybrid_lb": (_OWN_BALANCER, ()),
    "data_parallel_multi_port_external_lb": (_OWN_BALANCER, ()),
    "data_parallel_backend": (_OWN_DEVICES, ("mp",)),
}
"""Likewise, for a data_parallel_size above 1."""
SIZE_VARIABLE = "VLLM_DP_SIZE"
_SIZES = ("data_parallel_size", "prefill_context_parallel_size")


def with_sizes_as_settings(spec: RunSpec) -> RunSpec:
    """Move the flags that take more devices out of `extra_args`. Raises InputError."""
    settings, args = spec.settings, list(spec.extra_args)
    for name in _SIZES:
        places = [n for n, word in enumerate(args) if values_of([word], name) is not None]
        if len(places) + (getattr(settings, name) is not None) > 1:
            raise InputError(f"{name} is given twice. Remove it from extra_args.")
        values = values_of(args, name)
        if values is None or values == ["1"]:
            continue
        try:
            settings = settings.replace(**{name: " ".join(values)})
        except ValueError as error:
            raise InputError(sentence(f"extra_args: {error}")) from error
        del args[places[0] : places[0] + (1 if "=" in args[places[0]] else 2)]
    return spec.model_copy(update={"settings": settings, "extra_args": tuple(args)})


def refuse_other_hosts(settings: Settings, args: Sequence[str], env: Mapping[str, str]) -> None:
    """`args` are all of the server's flags. Raises InputError."""
    for name, reason in _refused(settings, args, env):
        raise InputError(
            f"{name} {reason}. Remove it; data_parallel_size alone starts every engine on this "
            "host, behind one server."
        )


def _refused(
    settings: Settings, args: Sequence[str], env: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    engines = settings.data_parallel_size or 1
    in_order = ",".join(map(str, range(settings.device_count)))  # they count the visible GPUs
    rows = {
        **_REFUSED,
        **(_REFUSED_WITH_ENGINES if engines > 1 else {}),
        "data_parallel_size_local": (_OTHER_HOSTS, (str(engines),)),
        "device_ids": (_OWN_DEVICES, (in_order,)),
    }
    for name, (reason, harmless) in rows.items():
        if (values := values_of(args, name)) is not None and " ".join(values) not in harmless:
            yield " ".join([name, *values]), reason
    if env.get(SIZE_VARIABLE, "1") != "1":
        yield SIZE_VARIABLE, _OWN_BALANCER

"""Finds vLLM, or installs it: the official wheel on a GPU, and a build from source on a CPU."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from profiler.core.errors import MachineError
from profiler.core.machine import Backend, Check, Machine
from profiler.core.spec import EngineSpec
from profiler.engines.base.host import HostFit
from profiler.engines.base.install import (
    Environment,
    ImageLayout,
    InstallContext,
    Installer,
    Program,
    Source,
)
from profiler.engines.vllm.install import locate, prerequisites
from profiler.engines.vllm.releases import NEWEST_RELEASE

_MOST_BYTECODE_WORKERS = 16


class VllmInstaller(Installer):
    image_layout = ImageLayout(
        ("vllm", "serve"),  # the entry point of its images differs between releases
        default_name="vllm/vllm-openai:v{version}",
        default_version=NEWEST_RELEASE,
    )
    package = "vllm"

    def locate(self, spec: EngineSpec, backend: Backend) -> Program:
        return locate.locate(spec, backend)

    def locate_source(self, source: Source, backend: Backend) -> Program:
        return locate.locate_source(source, backend)

    def prerequisites(self, environment: Environment) -> list[Check]:
        storage = super().prerequisites(environment)
        if environment.source:  # uv knows best which hosts a build is for
            return storage
        return prerequisites.install_checks(environment, storage)

    def fit_to_host(self, program: Program, machine: Machine, env: Mapping[str, str]) -> HostFit:
        return prerequisites.fit_to_host(program, machine, env)

    def install(self, context: InstallContext) -> None:
        from profiler.engines.vllm.install.cpu_build import install_cpu_build

        environment = context.environment
        if source := environment.source:
            context.create_environment()
            context.announce("Downloading vLLM and its packages, and building what has no wheel")
            _install_for_backend(context, partial(context.install_source, source, "vllm"))
        elif environment.backend == "cuda":
            _install_official_wheel(context)
        else:
            install_cpu_build(context)
        if not environment.program.exists():
            raise MachineError(
                f"{environment.title} has no `vllm` command. Ask for a newer release."
            )
        _compile_bytecode(context)

    def checks(self, machine: Machine, can_run_images: bool) -> Iterator[Check]:
        program = self.locate(EngineSpec(name="vllm"), machine.backend)
        environment, notes = program.environment, program.trailing_notes
        if environment is None or environment.ready:
            version = program.version or "unknown version"
            yield Check("vLLM", "ok", f"{version} at {shlex.quote(program.command[0])}{notes}")
        else:
            needs = self.prerequisites(environment)
            if any(need.status == "missing" for need in needs):
                detail = f"{program.version} cannot be installed{notes}"
                yield Check("vLLM", "missing", detail, "Fix what is missing below.")
            else:
                how = (
                    "from the official wheel"
                    if machine.devices
                    else "as a CPU build, in a few minutes"
                )
                yield Check("vLLM", "ok", f"the first run installs {program.version} {how}{notes}")
            yield from needs
        yield from self.fit_to_host(program, machine, os.environ).checks


def _install_official_wheel(context: InstallContext) -> None:
    environment = context.environment
    try:
        released = context.release_date("vllm")
    except MachineError as error:
        # Only the date is lost. uv knows more ways to log in to an index, and may still succeed.
        context.record(str(error))
        released = None
    context.create_environment()
    context.announce(
        f"Downloading vLLM {environment.version} and its packages: about 5 GB, and 10 GB on disk"
    )
    wanted = ("--only-binary", "vllm", f"vllm=={environment.version}")
    _install_for_backend(context, partial(context.install_as_of, released, *wanted))


def _install_for_backend(context: InstallContext, install: Callable[..., None]) -> None:
    """`install` takes further requirements."""
    from importlib.metadata import distributions

    environment = context.environment
    if environment.backend == "cpu":
        install()
        return
    install("setuptools")  # Older Triton imports it without requiring it.
    # `torch==X` is also met by a CPU build, which wins if one of the user's sources has it.
    installed = distributions(path=[str(environment.site_packages)])
    if not_cpu := [f"{p.name}!={p.version}" for p in installed if p.version.endswith("+cpu")]:
        context.announce("Replacing a CPU build of PyTorch with the CUDA one")
        install("setuptools", *not_cpu)


def _compile_bytecode(context: InstallContext) -> None:
    """Where Python may not write .pyc files itself, every start would compile them again."""
    context.announce("Compiling Python bytecode")
    environment = context.environment
    workers = min(len(os.sched_getaffinity(0)), _MOST_BYTECODE_WORKERS)
    options = ["-qq", f"-j{workers}", "-x", "/site-packages/.*/tests/"]
    # The status is ignored: some packages ship templates and files for other Python versions.
    context.succeeds([environment.python, "-m", "compileall", *options, environment.site_packages])

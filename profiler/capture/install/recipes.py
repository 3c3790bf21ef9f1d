"""The ways to fill an environment: vLLM's wheel, a CPU build of its source, or Transformers."""

import shutil
from collections.abc import Iterable
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path

from profiler.capture.install import cpu_kernels, cpu_source
from profiler.capture.install.environment import Environment
from profiler.capture.install.index_settings import IndexSettings, Sources
from profiler.capture.install.packages import Packages
from profiler.capture.install.release_files import ReleaseFile, download, find_release
from profiler.capture.install.wheel import write_wheel
from profiler.capture.install.workshop import Workshop
from profiler.core.errors import MachineError

# The versions that the CPU build is proven with, in place of vLLM's requirements/cpu.txt, which
# needs packages that are on no index.
_TORCH = "torch==2.13.0"
_NUMBA = "numba==0.65.0"
_BESIDE_TRANSFORMERS = (_TORCH, "accelerate==1.16.0", "bitsandbytes==0.50.2")


def install_official_wheel(workshop: Workshop) -> None:
    version = workshop.environment.version
    packages = Packages(workshop, IndexSettings.read())
    try:
        released = _release_date(find_release(version, packages.settings.merged))
    except MachineError as error:
        # Only the date is lost, and uv may still get in: it knows more ways to log in than we do.
        workshop.record(str(error))
        released = None
    packages.create_environment()
    workshop.announce(f"Downloading vLLM {version} and its packages, several GB")
    # Older Triton imports setuptools without requiring it.
    wanted = ("--only-binary", "vllm", f"vllm=={version}", "setuptools")
    packages.install_as_of(released, *wanted)
    # `torch==X` is also met by a CPU build, which wins if one of the user's sources has it.
    if cpu_builds := _cpu_builds(workshop.environment):
        workshop.announce("Replacing a CPU build of PyTorch with the CUDA one")
        packages.install_as_of(released, *wanted, *(f"{name}!={v}" for name, v in cpu_builds))


def _cpu_builds(environment: Environment) -> list[tuple[str, str]]:
    installed = distributions(path=[str(environment.site_packages)])
    return [(each.name, each.version) for each in installed if each.version.endswith("+cpu")]


def install_cpu_build(workshop: Workshop) -> None:
    environment = workshop.environment
    packages = Packages(workshop, IndexSettings.read())
    files = find_release(environment.version, packages.settings.merged)
    source = _fetch_source(workshop, files, packages.settings.merged)

    packages.create_environment()
    workshop.announce("Installing PyTorch and vLLM's other packages")
    _prefer_cpu_torch(packages)
    # The usual Triton has no CPU backend, and the build does without one.
    excluded = environment.scratch / "excluded.txt"
    excluded.write_text("triton\n")
    common = source / "requirements" / "common.txt"
    packages.install_as_of(
        _release_date(files), "--excludes", excluded, _TORCH, _NUMBA, "-r", common
    )

    cpu_kernels.build(workshop, source)
    # vLLM picks its CPU platform by the `+cpu` in its version.
    wheel = write_wheel(source, f"{environment.version}+cpu", environment.scratch)
    packages.install("--no-deps", "--no-index", "--no-cache", wheel)


def install_transformers(workshop: Workshop) -> None:
    environment = workshop.environment
    packages = Packages(workshop, IndexSettings.read())
    packages.create_environment()
    wanted = [f"transformers=={environment.version}", *_BESIDE_TRANSFORMERS]
    if environment.backend == "cuda":
        workshop.announce("Downloading PyTorch, Transformers and bitsandbytes, about 3 GB")
        wanted.append(_TORCH.replace("==", "!=") + "+cpu")  # one of the user's sources may have it
    else:
        workshop.announce("Installing PyTorch, Transformers and bitsandbytes")
        _prefer_cpu_torch(packages)
    packages.install(*wanted)


def _fetch_source(workshop: Workshop, files: list[ReleaseFile], sources: Sources) -> Path:
    environment = workshop.environment
    archive = environment.scratch / "vllm.tar.gz"
    if not archive.exists():
        release = next((file for file in files if file.name.endswith(".tar.gz")), None)
        if release is None:
            raise MachineError(
                f"The package index has only wheels of vLLM {environment.version}, and the CPU "
                "build needs its source release. Use an index that has it."
            )
        workshop.announce(f"Downloading {release.name}")
        download(release, archive, sources)
    source = environment.scratch / "source"
    if source.exists():
        shutil.rmtree(source)
    try:
        cpu_source.unpack(archive, source)
        cpu_source.patch(source)
    except MachineError:
        archive.unlink()  # Or the next try would fail on the same copy.
        raise
    return source


def _prefer_cpu_torch(packages: Packages) -> None:
    if not _install_cpu_torch(packages):
        packages.workshop.announce(
            "Found no CPU build of PyTorch; taking the default one, about 3 GB"
        )


def _install_cpu_torch(packages: Packages) -> bool:
    if packages.try_install("--no-deps", f"{_TORCH}+cpu"):
        return True
    # Someone who replaced the default index does not expect downloads from PyTorch's own.
    sources = packages.settings.merged
    if sources.index or sources.no_index:
        return False
    return packages.try_install("--no-deps", "--torch-backend", "cpu", _TORCH)


def _release_date(files: Iterable[ReleaseFile]) -> datetime | None:
    return min((file.uploaded for file in files if file.uploaded), default=None)

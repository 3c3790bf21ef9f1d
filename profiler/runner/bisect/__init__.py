"""Finds the first release that fails the gate."""

from profiler.runner.bisect.releases import Build, builds_between
from profiler.runner.bisect.search import Bisection, Trial, bisect_builds

__all__ = ["Bisection", "Build", "Trial", "bisect_builds", "builds_between"]

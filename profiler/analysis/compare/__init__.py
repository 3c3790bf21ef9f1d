"""Compares runs with earlier ones, and says what changed and why."""

from profiler.analysis.compare.gate import Comparison, Gate, GateRules, run_gate
from profiler.analysis.compare.status import Status

__all__ = ["Comparison", "Gate", "GateRules", "Status", "run_gate"]

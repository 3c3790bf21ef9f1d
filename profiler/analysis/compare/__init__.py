"""Compares runs with earlier ones, and says what changed and why."""

from profiler.analysis.compare.gate import Comparison, Gate, GateRules, Status, run_gate

__all__ = ["Comparison", "Gate", "GateRules", "Status", "run_gate"]

"""Sets runs against earlier ones, and says what changed and why."""

from profiler.analysis.compare.gate import Comparison, Gate, Rules, Status, run_gate

__all__ = ["Comparison", "Gate", "Rules", "Status", "run_gate"]

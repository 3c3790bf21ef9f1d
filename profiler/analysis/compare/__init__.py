"""Sets runs against earlier ones, and says what changed and why."""

from profiler.analysis.compare.gate import Gate, Rules, run_gate
from profiler.analysis.compare.verdict import Comparison, Status

__all__ = ["Comparison", "Gate", "Rules", "Status", "run_gate"]

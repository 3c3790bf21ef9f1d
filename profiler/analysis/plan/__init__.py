"""From a model, a context and a concurrency to the machines and settings that serve them."""

from profiler.analysis.plan.request import SCENARIO, Question, ask
from profiler.analysis.plan.result import Plan, make_plan
from profiler.analysis.plan.search import Trial

__all__ = ["SCENARIO", "Plan", "Question", "Trial", "ask", "make_plan"]

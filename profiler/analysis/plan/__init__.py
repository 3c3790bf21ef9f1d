"""From a model, a context and a concurrency to the machines and settings that serve them."""

from profiler.analysis.plan.answer import Plan, make_plan
from profiler.analysis.plan.asking import SCENARIO, ask
from profiler.analysis.plan.question import Question, Trial

__all__ = ["SCENARIO", "Plan", "Question", "Trial", "ask", "make_plan"]

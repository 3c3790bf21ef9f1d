"""From a model, a context and a concurrency to the machines and settings that serve them."""

from profiler.analysis.plan.request import SCENARIO, PlanRequest, read_plan_request
from profiler.analysis.plan.result import PlanResult, make_plan
from profiler.analysis.plan.search import Candidate

__all__ = ["SCENARIO", "Candidate", "PlanRequest", "PlanResult", "make_plan", "read_plan_request"]

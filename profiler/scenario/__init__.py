"""From a scenario file to the list of runs that it asks for."""

from profiler.scenario.load import Scenario, examples, load_scenario, scenario_from_dict
from profiler.scenario.model import scenario_schema

__all__ = ["Scenario", "examples", "load_scenario", "scenario_from_dict", "scenario_schema"]

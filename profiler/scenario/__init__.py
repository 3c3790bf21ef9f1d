"""From a scenario file to the list of runs that it asks for."""

from profiler.scenario.load import Scenario, load_scenario, scenario_from_dict
from profiler.scenario.schema import scenario_schema
from profiler.scenario.shipped import examples

__all__ = ["Scenario", "examples", "load_scenario", "scenario_from_dict", "scenario_schema"]

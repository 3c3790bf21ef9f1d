"""kvscope with one more line in its registry."""

from profiler.cli.main import main
from profiler.engines.registry import ENGINES

ENGINES["toy"] = "tests.support.toy_engine:Toy"

main()

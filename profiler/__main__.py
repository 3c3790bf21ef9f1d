"""`python -m profiler` is the `kvscope` command."""

from profiler.cli.main import main

main()

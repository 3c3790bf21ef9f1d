#!/usr/bin/env bash
# Installs kvscope with its test tools in .venv, and runs the tests. Arguments go to pytest.
# Two tests start real vLLM. --all adds the other real starts, and the other `extended` tests.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
use_venv ".[test]"
# Where Python may not write .pyc files, each command in a test would compile kvscope again.
python -m compileall -q profiler tests/support
exec pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder "$@"

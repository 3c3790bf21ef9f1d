#!/usr/bin/env bash
# Installs kvscope in .venv, and profiles real vLLM. Arguments go to `kvscope run`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
use_venv .
exec kvscope run scenarios/quickstart.yaml "$@"

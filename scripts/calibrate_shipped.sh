#!/usr/bin/env bash
# Regenerates the shipped constants from the published figures. Run it after changing a formula.
set -euo pipefail
cd "$(dirname "$0")/.."
kvscope calibrate results/published/vllm.jsonl --from-scratch \
  --out "${1:-profiler/estimate/calibration.json}"

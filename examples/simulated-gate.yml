# Copy this to .github/workflows/. It gates a vLLM upgrade, or any other change to
# memory/scenario.yaml, on a runner with no GPU: it simulates the scenario's starts, and fails if
# they hold less KV cache than memory/baseline does. Name the release in the scenario, as in
# `engine: {version: 0.34.0}`. Make the baseline on any Linux machine, and commit it:
#   kvscope run memory/scenario.yaml --simulate --gpu h100 --out memory/baseline
# Make it again when you accept a change or upgrade kvscope, whose constants are in the figures.
name: Simulated serving memory

on:
  pull_request:
    paths: [memory/**]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Make room for vLLM's 10 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      - name: Install kvscope
        env:
          # A repository variable: the git+https address of your copy of kvscope, or a wheel's path.
          KVSCOPE_SOURCE: ${{ vars.KVSCOPE_SOURCE }}
        run: pip install "${KVSCOPE_SOURCE:?Set the repository variable KVSCOPE_SOURCE}"

      - name: Simulate
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: kvscope run memory/scenario.yaml --simulate --gpu h100 --out simulated

      - name: Compare
        if: ${{ !cancelled() }}
        run: kvscope compare memory/baseline simulated --format markdown >> "$GITHUB_STEP_SUMMARY"

      - name: Report
        if: ${{ !cancelled() }}
        run: kvscope report memory/baseline simulated --out simulated/report.html

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: simulated-serving-memory
          path: simulated

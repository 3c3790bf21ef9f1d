# Copy this to .github/workflows/. It measures memory/scenario.yaml, and fails if that holds less
# KV cache than memory/baseline does. Make the baseline on the same kind of runner, and commit it:
#   kvscope run memory/scenario.yaml --out memory/baseline
name: Serving memory

on:
  pull_request:
    paths: [memory/**]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    # A CPU checks the KV arithmetic only. For activation and graphs, name a runner with your GPU.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install kvscope
        env:
          # A repository variable: the git+https address of your copy of kvscope, or a wheel's path.
          KVSCOPE_SOURCE: ${{ vars.KVSCOPE_SOURCE }}
        run: pip install "${KVSCOPE_SOURCE:?Set the repository variable KVSCOPE_SOURCE}"

      - name: Measure
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: kvscope run memory/scenario.yaml --out measured

      - name: Compare
        if: ${{ !cancelled() }}
        run: kvscope compare memory/baseline measured --format markdown >> "$GITHUB_STEP_SUMMARY"

      - name: Report
        if: ${{ !cancelled() }}
        run: kvscope report memory/baseline measured --out measured/report.html

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: serving-memory
          path: measured

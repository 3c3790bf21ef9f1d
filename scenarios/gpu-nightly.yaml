# What today's nightly build of vLLM does to memory, against the last release.
# Afterwards: kvscope compare kvscope-results/gpu-nightly
# Run it again tomorrow: only the new nightly is measured, and the report shows the history.
model: Qwen/Qwen3-8B

settings:
  load_format: dummy
  max_model_len: 8192

sweep:
  install:
    - vllm==0.35.0
    - vllm --pre --extra-index-url https://wheels.vllm.ai/nightly

compile_cache: warm

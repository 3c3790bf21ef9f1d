# What an upgrade of vLLM does to memory. Each release is installed if it is not at hand.
# Afterwards: kvscope compare kvscope-results/upgrade
model: HuggingFaceTB/SmolLM2-135M-Instruct

settings:
  dtype: float32
  max_num_seqs: 4

sweep:
  engine_version: [0.34.0, 0.35.0]
  max_model_len: [1024, 4096]

workload:
  concurrency: 4
  prompt_tokens: 256
  output_tokens: 16

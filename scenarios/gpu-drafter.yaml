# What speculative decoding costs in KV cache: no drafter, one with no weights, and a small model.
# Three starts on one 40 GB GPU.
model: Qwen/Qwen3-8B

settings:
  max_model_len: 16K
  max_num_seqs: 64

sweep:
  speculative_config:
    - null
    - {method: ngram, num_speculative_tokens: 3}
    - {method: draft_model, model: Qwen/Qwen3-0.6B, num_speculative_tokens: 3}

compile_cache: cold  # otherwise earlier starts decide which points compile, and that costs memory

workload:
  concurrency: 16
  prompt_tokens: 2K
  output_tokens: 256

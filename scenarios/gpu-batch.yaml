# What a larger batch costs: activations and graphs grow, and the KV pool gives way.
# Six starts on one 24 GB GPU.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_model_len: 4K

sweep:
  max_num_seqs: [16, 64, 256]
  max_num_batched_tokens: [2K, 8K]

compile_cache: cold  # otherwise earlier starts decide which points compile, and that costs memory

# More requests than the smallest batch holds, so that some have to wait.
workload:
  concurrency: 64
  prompt_tokens: 512
  output_tokens: 128

# What a longer context costs: the KV pool hardly changes, but fewer full-length requests fit.
# Four starts on one 24 GB GPU.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_num_seqs: 64
  max_num_batched_tokens: 2048

sweep:
  max_model_len: [4K, 8K, 16K, 32K]

compile_cache: cold  # otherwise earlier starts decide which points compile, and that costs memory

workload:
  concurrency: 16
  prompt_tokens: [1024, 3072]
  output_tokens: 128

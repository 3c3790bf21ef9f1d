# How much of the KV pool each level of load uses, and where preemption begins.
# Two starts on one 24 GB GPU. Each serves all nine workloads.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_model_len: 4K
  max_num_seqs: 256

sweep:
  kv_cache_dtype: [auto, fp8]

timeouts:
  workload: 20m  # the top of the ramp is slow on a small card

workloads:
  - {concurrency: 4, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 8, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 16, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 32, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 64, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 128, prompt_tokens: 1K, output_tokens: 512}
  - {concurrency: 256, prompt_tokens: 1K, output_tokens: 512}
  # What a common system prompt saves, and then what short answers among the long ones do.
  - {concurrency: 64, prompt_tokens: 1K, shared_prefix_tokens: 768, output_tokens: 512}
  - {concurrency: 64, prompt_tokens: 1K, output_tokens: [128, 512]}

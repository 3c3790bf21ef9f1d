# Three ways to spread a large MoE over one host. Each device holds whole experts. Each data-parallel
# engine has its own KV pool, and its own copy of the attention weights.
# Three starts on eight 80 GB GPUs.
model: Qwen/Qwen3-235B-A22B

settings:
  enable_expert_parallel: true
  quantization: fp8
  max_model_len: 32K
  load_format: dummy  # the same memory without the download

include:
  - {tensor_parallel_size: 8}
  - {tensor_parallel_size: 4, data_parallel_size: 2}
  - {data_parallel_size: 8}

workloads:
  - {concurrency: 32, prompt_tokens: 4K, output_tokens: 256}
  - {concurrency: 256, prompt_tokens: 4K, output_tokens: 256}

timeouts: {startup: 1h}

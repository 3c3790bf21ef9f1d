# What CUDA graphs cost in memory and win in speed, by mode and by the sizes captured.
# Eight starts on one 24 GB GPU.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_model_len: 4K
  max_num_seqs: 128

sweep:
  cudagraph_mode: [PIECEWISE, FULL_DECODE_ONLY, FULL_AND_PIECEWISE]
  cudagraph_capture_sizes:
    - [1, 2, 4, 8, 16]
    - null  # vLLM's own list

include:
  - cudagraph_mode: NONE  # the baseline: compiled, without graphs
  - enforce_eager: true  # neither graphs nor compilation

compile_cache: cold  # otherwise earlier starts decide which points compile, and that costs memory

workload:
  concurrency: 16
  prompt_tokens: 256
  output_tokens: 2K  # long enough that the speeds can be compared

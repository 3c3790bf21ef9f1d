# Calibrates the model for your GPU and vLLM release. Afterwards:
#   kvscope calibrate kvscope-results/gpu-calibrate --out calibration.json
# Each run makes one term the largest. The weights are random, so none are downloaded.
model: Qwen/Qwen3-4B
compile_cache: warm

settings:
  load_format: dummy
  max_model_len: 4096
  max_num_seqs: 8
  max_num_batched_tokens: 2048

include:
  # The sampler, then the forward pass, then a first compilation.
  - {max_num_seqs: 256}
  - {max_num_seqs: 512}
  - {max_num_batched_tokens: 8192}
  - {max_num_batched_tokens: 16384}
  - {compile_cache: cold}

  # Graphs: their number, apart from their largest size.
  - {cudagraph_mode: NONE}
  - {cudagraph_capture_sizes: [1, 2, 4, 8]}
  - {cudagraph_capture_sizes: [1, 1024]}
  - {max_cudagraph_capture_size: 128}
  - {max_cudagraph_capture_size: 512}

  # Other shapes, from which the held-out error and the intervals come.
  - {model: Qwen/Qwen3-0.6B, max_num_seqs: 256}
  - {model: Qwen/Qwen2.5-1.5B, max_num_seqs: 256}
  - {model: microsoft/phi-2, max_num_seqs: 256, max_model_len: 2048}

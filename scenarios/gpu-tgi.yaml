# TGI in its container image: what the prefill limit takes from the pool, and what graphs cost.
# Four starts on one 24 GB GPU, with Docker or Apptainer.
model: Qwen/Qwen2.5-3B-Instruct

engine:
  name: tgi
  image: ghcr.io/huggingface/text-generation-inference:3.3.5

settings:
  max_model_len: 4K

sweep:
  max_num_batched_tokens: [4K, 16K]
  cudagraph_mode: [NONE, FULL_DECODE_ONLY]

workload:
  concurrency: 16
  prompt_tokens: 256
  output_tokens: 128

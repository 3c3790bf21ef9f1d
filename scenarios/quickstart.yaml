# How context length, batch size and CUDA graphs divide the memory of a small model.
# Eight starts on a GPU. Four on a CPU, which has no graphs.
model: HuggingFaceTB/SmolLM2-135M-Instruct

settings:
  dtype: float32  # several times faster than bfloat16 on many CPUs

sweep:
  max_model_len: [1024, 4096]
  max_num_seqs: [4, 16]
  cudagraph_mode: [NONE, FULL_AND_PIECEWISE]

# Shows how little of the reserved KV pool four short requests use.
workload:
  concurrency: 4
  prompt_tokens: 256
  output_tokens: 16

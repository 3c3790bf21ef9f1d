# GPT-2 in four precisions on plain Transformers, beside the rule "parameters × 1.2".
# Four starts. It needs no GPU.
model: openai-community/gpt2
engine: transformers

settings:
  max_num_seqs: 1
  max_model_len: 256  # a processor without 16-bit arithmetic takes minutes over more

sweep:
  dtype: [float32, bfloat16]
  quantization: [null, bitsandbytes-8bit, bitsandbytes]

exclude:
  - {dtype: float32, quantization: bitsandbytes-8bit}
  - {dtype: float32, quantization: bitsandbytes}

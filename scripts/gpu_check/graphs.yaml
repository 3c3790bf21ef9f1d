# What decode graphs cost for a model of 1.1B parameters with random weights. It needs 6 GiB.
model: ./model.json

engine:
  name: transformers
  command: ["PYTHON"]  # gpu_check.sh fills this in

settings:
  max_num_seqs: 32
  max_model_len: 512

include:
  - cudagraph_mode: NONE
  - cudagraph_capture_sizes: [1]
  - cudagraph_capture_sizes: [32]
  - cudagraph_capture_sizes: [1, 2, 4, 8, 16, 32]
  - cudagraph_capture_sizes: [1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30, 32]

timeouts: {startup: 120}

# The longest context that really starts, on one GPU and on two, as jobs of a cluster:
#   kvscope submit gpu-cluster.yaml --to slurm --wait
model: Qwen/Qwen3-8B

settings:
  load_format: dummy  # no weights are downloaded

sweep:
  tensor_parallel_size: [1, 2]

find: max_model_len

slurm:
  time: 1h
  cpus_per_gpu: 4
  memory_per_gpu: 24GiB

kubernetes:
  cpus_per_gpu: 4
  memory_per_gpu: 24GiB
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}

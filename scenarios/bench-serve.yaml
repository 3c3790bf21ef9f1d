# KV use and preemptions while vLLM's own benchmark sends requests at two rates.
# One start on one 24 GB GPU. The `vllm` is the one that serves.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_model_len: 4K

workloads:
  - command: >
      vllm bench serve --base-url {url} --model {model}
      --dataset-name random --random-input-len 1024 --random-output-len 256 --ignore-eos
      --request-rate 2 --num-prompts 120
      --save-result --result-dir {output_dir}
  - command: >
      vllm bench serve --base-url {url} --model {model}
      --dataset-name random --random-input-len 1024 --random-output-len 256 --ignore-eos
      --request-rate 8 --num-prompts 480
      --save-result --result-dir {output_dir}

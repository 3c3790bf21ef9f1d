# KV use and preemptions while GuideLLM sends a minute of requests at random intervals.
# One start on one 24 GB GPU. Install GuideLLM first; these are the flags of its release 0.8.
model: Qwen/Qwen3-4B

settings:
  gpu_memory_utilization: 90%  # the default differs between vLLM releases
  max_model_len: 4K

workloads:
  - command: >
      guidellm run --backend kind=openai_http,target={url}
      --profile kind=poisson,rate=4 --constraint kind=max_duration,seconds=60
      --data kind=synthetic_text,prompt_tokens=1024,output_tokens=256
      --output kind=json,path={output_dir}/benchmarks.json --disable-console-interactive

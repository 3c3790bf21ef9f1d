"""Runs in the engine's Python: measures the job on each line of stdin, and imports torch once."""

import json
import sys

import cuda_stand_in
import kvscope_generate as child
import torch

child.enter = lambda phase, _: answer.update(phase=phase)

for line in sys.stdin:
    job, answer = child.parse_job(json.loads(line)), {"figures": {}}
    child.torch = torch
    if job.device == "cuda":
        job.device = cuda_stand_in.Device("cpu")
        child.torch = cuda_stand_in.torch_with_cuda(room_for_graphs=3)
    try:
        with torch.no_grad():
            child.measure(job, answer)
    except Exception as error:
        answer |= {"error": repr(error), "is_shortage": bool(child.out_of_memory(error))}
    print(json.dumps(answer), flush=True)

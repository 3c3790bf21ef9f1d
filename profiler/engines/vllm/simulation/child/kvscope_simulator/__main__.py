"""Imports vLLM once, then forks a simulated start for each connection to a Unix socket.

Each message is one line of JSON. kvscope sends the job. The start may ask for a drafter's files,
then sends its resolved settings and gets the overheads. Its last message is the report.
"""

import gc
import json
import os
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any

from .isolation import isolate

_OFTEN_NEEDED = (
    "v1.worker.gpu_worker",
    "v1.worker.gpu.model_runner",
    "v1.worker.gpu_model_runner",
    "v1.attention.backends.flash_attn",
    "v1.attention.backends.flashinfer",
    "v1.attention.backends.triton_attn",
    "model_executor.models.llama",
    "model_executor.models.transformers",
)


def _patch_and_import_vllm() -> None:
    from . import dispatch, distributed, driver, kernels, loading, operators, tensors  # noqa: F401

    for name in ("torch._dynamo", "torch.utils._device"):  # these must see the real torch.cuda
        import_module(name)
    tensors.patch_tensors()
    dispatch.patch_registration()
    driver.patch_torch_cuda()
    distributed.patch_torch_distributed()
    operators.patch_binaries()
    import_module(".start", __package__)
    for name in _OFTEN_NEEDED:
        with suppress(ImportError):
            import_module(f"vllm.{name}")


def _serve(connection: socket.socket) -> None:
    from .start import simulate

    stream = connection.makefile("rw", encoding="utf-8")

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=stream, flush=True)

    def ask(message: dict[str, Any]) -> Any:
        send(message)
        return json.loads(stream.readline())

    job = json.loads(stream.readline())
    log = os.open(job["log"], os.O_WRONLY | os.O_APPEND)
    for output in (sys.stdout, sys.stderr):
        os.dup2(log, output.fileno())
    send({"report": simulate(job, ask)})


def main(socket_path: str) -> None:
    isolate()
    gc.disable()  # importing makes millions of objects and no garbage
    _patch_and_import_vllm()
    gc.freeze()  # vLLM collects often, and a fork would copy every page that the collector visits
    gc.enable()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(socket_path)
    listener.listen()
    while True:
        connection, _ = listener.accept()
        if (child := os.fork()) == 0:
            try:
                _serve(connection)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        connection.close()
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1])

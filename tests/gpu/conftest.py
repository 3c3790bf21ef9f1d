import subprocess

import pytest

from profiler.capture.devices import find_machine, nvml_problem
from tests.support.torch import PYTHON


@pytest.fixture(scope="module")
def devices():
    if problem := nvml_problem():
        pytest.skip(f"no usable GPU: {problem}")
    found = find_machine().devices
    if not found:
        pytest.skip("CUDA_VISIBLE_DEVICES hides every GPU")
    check = [PYTHON, "-c", "import torch; assert torch.cuda.is_available()"]
    if subprocess.run(check, capture_output=True).returncode:
        pytest.skip(f"{PYTHON} has no torch with CUDA; set KVSCOPE_TEST_TORCH_PYTHON")
    return found

"""The Python whose torch the GPU tests use, always in a child process."""

import os
import sys

PYTHON = os.environ.get("KVSCOPE_TEST_TORCH_PYTHON", sys.executable)

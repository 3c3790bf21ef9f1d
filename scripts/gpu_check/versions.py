"""Prints what the engine's Python has, and exits 1 unless its torch can use a GPU."""

import platform
import sys
from importlib.metadata import distributions

print(platform.platform(), f"Python {platform.python_version()} at {sys.executable}", sep="\n")
print(*sorted(f"{each.name}=={each.version}" for each in distributions()), sep="\n")

import torch  # noqa: E402 (the list above is wanted most where this fails)

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} cannot use a GPU here, so the GPU tests will skip.")
print(f"torch {torch.__version__} on {torch.cuda.get_device_properties(0)}")

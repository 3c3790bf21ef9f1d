"""What decides how vLLM loads a model, and what comes of it."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Loading:
    version: str
    dtype: str
    """Resolved: float16, bfloat16 or float32."""
    tp: int
    pp: int
    max_model_len: int = field(compare=False)
    """No weight depends on it, so that a search over lengths finds its answers cached."""
    quantization: str | None
    """The `--quantization` flag."""
    compute_capability: float | None
    on_cpu: bool

    @property
    def element_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def capability(self) -> float:
        """A GPU that is known only by its size is taken for a Hopper."""
        return self.compute_capability or 9.0


class Term(NamedTuple):
    label: str
    formula: str
    bytes: int


@dataclass(frozen=True)
class StageWeights:
    """What one tensor-parallel rank of one pipeline stage holds once the model is loaded."""

    layers: range
    parameter_bytes: int
    buffer_bytes: int
    """RoPE tables, workspaces and the allocator's rounding: the rest of "Model loading took"."""
    terms: tuple[Term, ...]
    """They sum to the total."""
    uncertainty: float
    """Relative."""
    warnings: tuple[str, ...]

    @property
    def total_bytes(self) -> int:
        return self.parameter_bytes + self.buffer_bytes

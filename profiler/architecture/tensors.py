"""The tensors that a model is made of, and how tensor parallelism divides them.

These are named tuples, since every prediction makes and hashes many of them.
"""

from typing import NamedTuple


class Dim(NamedTuple):
    """One dimension of a tensor, as the sum of a split, a replicated and a grouped part."""

    split: int = 0
    """Divided evenly among the ranks."""
    whole: int = 0
    """Held in full by every rank."""
    groups: int = 0
    """KV heads or state groups: divided until each rank has one, and then copied."""
    group_size: int = 0

    def on_rank(self, tp: int) -> int:
        return self.split // tp + self.whole + max(1, self.groups // tp) * self.group_size


class Scheme(NamedTuple):
    """How a quantized matrix is stored."""

    format: str
    """int, fp8, mxfp4, nvfp4 or nf4."""
    bits: int
    group_size: int | None = None
    """How many inputs share a scale; None for all of them."""
    block_rows: int | None = 1
    """How many outputs share a scale; None for all of them."""
    scale_bytes: int | None = None
    """The size of one scale; None if scales have the model's dtype."""
    zero_points: bool = False
    reordered: bool = False
    """Its inputs are sorted by activation (GPTQ's `desc_act`)."""
    weight_only: bool = True


ONE = Dim(whole=1)


class Tensor(NamedTuple):
    part: str
    """The row of `estimate --explain` that includes it, such as "attention"."""
    rows: Dim
    columns: Dim = ONE
    experts: int = 0
    """How many such matrices are stacked in it; 0 outside routed experts."""
    modules: tuple[str, ...] = ()
    """The names that checkpoints give this linear layer. A tensor with none is never quantized."""
    float32: bool = False
    scheme: Scheme | None = None
    copied_rows: int = 0
    """Rows that the engine fills with a copy, and that the checkpoint does not hold."""

    def elements(self, tp: int = 1) -> int:
        return (self.experts or 1) * self.rows.on_rank(tp) * self.columns.on_rank(tp)

    @property
    def published_elements(self) -> int:
        return self.elements() - self.copied_rows * self.columns.on_rank(1)


Tensors = tuple[Tensor, ...]

EMBEDDING = "embedding"
OUTPUT_HEAD = "output head"
POSITIONS = "position embedding"
ATTENTION = "attention"
STATE = "state layers"
MLP = "MLP"
EXPERTS = "experts"
ROUTER = "routers"
NORMS = "norms"
VISION = "vision tower"
AUDIO = "audio tower"


def split(size: int) -> Dim:
    return Dim(split=size)


def whole(size: int) -> Dim:
    return Dim(whole=size)


def linear(
    part: str,
    rows: Dim,
    columns: Dim,
    modules: tuple[str, ...] = (),
    *,
    bias: bool = False,
    experts: int = 0,
) -> Tensors:
    weight = Tensor(part, rows, columns, experts, modules)
    return (weight, Tensor(part, rows, ONE, experts)) if bias else (weight,)


def norms(size: int, vectors: int = 1, part: str = NORMS) -> Tensors:
    return (Tensor(part, whole(size)),) * vectors


def unsplit(tensors: Tensors) -> Tensors:
    """The same tensors, in full on every rank."""
    return tuple(
        t._replace(rows=whole(t.rows.on_rank(1)), columns=whole(t.columns.on_rank(1)))
        for t in tensors
    )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

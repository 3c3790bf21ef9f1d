"""The tokens of full-length requests that a whole server holds, whatever its engine logged."""

from typing import NamedTuple

from profiler.core.figures import Figures, Pool
from profiler.core.record import Record
from profiler.engines.registry import accounting_of

_LOGGED_STEP = 0.01
"""A log prints the concurrency to two decimals."""
_USUAL_BLOCK_SIZE = 16


class Capacity(NamedTuple):
    tokens: int
    resolution: float = 0
    """The smallest change that the evidence can show."""


def full_length(record: Record) -> int | None:
    for settings in (record.effective_settings, record.settings):
        if isinstance(length := settings.get("max_model_len"), int) and length > 0:
            return length
    return None


def capacity_of(record: Record) -> Capacity | None:
    figures, length = record.pool, full_length(record)
    if count_is_capacity(record):
        return Capacity(figures.kv_cache_tokens or 0)
    if figures.max_concurrency and length:
        return _from_concurrency(record, figures.max_concurrency, length, _is_rounded(figures))
    if figures.kv_cache_blocks and counts_only_blocks(record):
        return Capacity(figures.kv_cache_blocks * _block_size(record))
    return None


def counts_only_blocks(record: Record) -> bool:
    """The oldest releases log nothing else, and give every layer the same blocks."""
    return accounting_of(record).states_only_blocks and not record.figures.kv_cache_tokens


def like_capacities(base: Record, new: Record) -> tuple[Capacity | None, Capacity | None]:
    """Both in the same terms, so that equal pools give equal numbers."""
    old, now = base.pool, new.pool
    old_length, length = full_length(base), full_length(new)
    if _count_alike(base, new) or not (
        old.max_concurrency and now.max_concurrency and old_length and length
    ):
        return capacity_of(base), capacity_of(new)
    is_rounded = _is_rounded(old) or _is_rounded(now)
    return (
        _from_concurrency(base, old.max_concurrency, old_length, is_rounded),
        _from_concurrency(new, now.max_concurrency, length, is_rounded),
    )


def count_is_capacity(record: Record) -> bool:
    """Before vLLM 0.21 a hybrid's count is not, and then it disagrees with the concurrency.

    The prediction shows that too, where the log has rounded the concurrency or lost it.
    """
    both = filter(None, (record.figures, record.predicted))
    return bool(record.figures.kv_cache_tokens) and all(_agrees(each, record) for each in both)


def _agrees(figures: Figures, record: Record) -> bool:
    tokens, requests, length = figures.kv_cache_tokens, figures.max_concurrency, full_length(record)
    if not (tokens and requests and length):
        return True
    error = _LOGGED_STEP / 2 * _is_rounded(figures)
    padded = length + _padding(record)
    return (requests - error) * length - 1 <= tokens <= (requests + error) * padded + 1


def _padding(record: Record) -> int:
    """The unused end of a full-length request's last block."""
    return -(full_length(record) or 0) % _block_size(record)


def _block_size(record: Record) -> int:
    size = record.effective_settings.get("block_size")
    return size if isinstance(size, int) and size > 0 else _USUAL_BLOCK_SIZE


def _count_alike(base: Record, new: Record) -> bool:
    """From vLLM 0.21 the count of a uniform model leaves the padding out."""
    rules = {accounting_of(each).leaves_padding_out_of_tokens for each in (base, new)}
    is_same_rule = len(rules) == 1 or not (_padding(base) or _padding(new))
    return is_same_rule and count_is_capacity(base) and count_is_capacity(new)


def _is_rounded(figures: Figures | Pool) -> bool:
    return figures.max_concurrency == round(figures.max_concurrency or 0, 2)


def _from_concurrency(
    record: Record, requests: float, length: int, is_rounded: bool
) -> Capacity | None:
    tokens = round((round(requests, 2) if is_rounded else requests) * length)
    step = _LOGGED_STEP * length * record.engine_count
    return Capacity(tokens, step * is_rounded) if tokens > 0 else None

"""`estimate --explain`: each term's formula, with the numbers filled in."""

from collections import Counter
from collections.abc import Iterator

from profiler.core.calibration import Calibration, Factors, Linear, Setup
from profiler.core.figures import LABELS
from profiler.core.units import counted, format_bytes
from profiler.engines.base.model import Explanation
from profiler.engines.vllm.sizing.budget import Sizing

_LABELS = LABELS | {
    "context_bytes": "context",
    "warmup_bytes": "warm-up",
    "margin_bytes": "margin",
}
_Row = list[str]


def explain(sizing: Sizing, calibration: Calibration) -> list[Explanation]:
    stage, setup = sizing.limiting_stage, sizing.start.setup
    weights = [
        [term.label, term.formula, format_bytes(term.bytes)]
        for loaded in stage.formulas.loaded
        for term in loaded.terms
    ]
    overheads = []
    used: dict[str, None] = {}
    for figure, formulas in stage.formulas.overheads.items():
        largest = stage.formulas.largest(figure, calibration, setup)
        for formula in formulas:
            label = _LABELS[figure]
            if len(formulas) > 1:
                label = f"{formula.label}{' (the peak)' if formula is largest else ''}"
            size = format_bytes(formula.evaluate(calibration, setup))
            overheads.append([label, _spelled_out(formula, calibration, setup), size])
            used |= dict.fromkeys(formula.fitted)
    origins = [_origin(name, calibration, setup) for name in used]
    tables = [
        Explanation("Weights", weights),
        Explanation("Overheads", overheads),
        Explanation("The KV pool", list(_pool_rows(sizing))),
        Explanation("Fitted constants", origins, ("constant", "fitted on")),
    ]
    return [table for table in tables if table.rows]


def _spelled_out(formula: Linear, calibration: Calibration, setup: Setup) -> str:
    parts = [f"{label} {_product(factors)}" for label, factors in formula.exact.items()]
    for name, factors in formula.fitted.items():
        value = calibration.value(name, setup)
        shown = format_bytes(value) if name.endswith(("_bytes", "_layer")) else f"{value:.3g}"
        parts.append(f"{name} {shown}" + (f" × {_product(factors)}" if factors else ""))
    return " + ".join(parts) or "counted as non-torch in this release"


def _product(factors: Factors) -> str:
    return " × ".join(f"{factor:,}" for factor in factors)


def _origin(name: str, calibration: Calibration, setup: Setup) -> _Row:
    found = calibration.nearest(name, setup)
    if found is None:
        return [name, "nothing yet, so it is 0"]
    constant, own = found[0], found[0].setup
    versions = " to ".join(dict.fromkeys([own.version, constant.last_version]))
    where = ", ".join(filter(None, [versions, own.gpu, own.layout]))
    return [name, f"{where} ({counted(constant.runs, 'run')})"]


def _pool_rows(sizing: Sizing) -> Iterator[_Row]:
    start, stage, pool = sizing.start, sizing.limiting_stage, sizing.pool
    resolved, layout, layers = start.resolved, start.layout, stage.formulas.weights.layers
    if stage.budget_bytes is not None and resolved.gpu is not None:
        share = f"{resolved.gpu_memory_utilization:g} × {format_bytes(resolved.gpu.total_bytes)}"
        yield ["budget", share, format_bytes(stage.budget_bytes)]
        charges = (f"{_LABELS[name]} {format_bytes(size)}" for name, size in stage.charges.items())
        yield ["available", " − ".join(["budget", *charges]), format_bytes(stage.available_bytes)]
    per_token = Counter(filter(None, layout.of_stage(layout.token_bytes, layers)))
    formula = " + ".join(f"{count} layers × {size:,} B" for size, count in per_token.items())
    yield ["per token", formula, f"{layout.bytes_per_token(layers):,} B"]
    pages = layout.segments(layers)
    page = f"{stage.formulas.block_bytes // max(pages, 1):,} B per {layout.block_size} tokens"
    yield ["per block", f"{pages} layers in a group × {page}", f"{stage.formulas.block_bytes:,} B"]
    if pool is None:
        return
    division = (
        f"{max(stage.available_bytes, 0):,} B ÷ {stage.formulas.block_bytes:,} B, rounded down"
    )
    if start.request.settings.num_gpu_blocks_override:
        division = "num_gpu_blocks_override"
    yield [
        "blocks",
        division + " to whole 2 MiB per layer" * resolved.is_extensible,
        f"{pool.blocks:,}",
    ]
    held = Counter(
        (group.kind.rule, layout.group_blocks(group, pool.max_model_len)) for group in layout.groups
    )
    by_group = " + ".join(f"{count} {rule} × {blocks:,}" for (rule, blocks), count in held.items())
    needed = layout.blocks_per_request(pool.max_model_len)
    yield ["per request", f"groups × blocks: {by_group}", f"{needed:,}"]
    yield ["requests", f"{pool.blocks:,} ÷ {needed:,}", f"{pool.concurrency:,.2f}"]
    tokens = f"{pool.blocks:,} ÷ {len(layout.groups)} groups × {layout.block_size}"
    if resolved.traits.logs_tokens_from_concurrency:
        tokens = f"{pool.concurrency:,.2f} × {pool.max_model_len:,}"
    yield ["tokens", tokens, f"{pool.logged_tokens:,}"]

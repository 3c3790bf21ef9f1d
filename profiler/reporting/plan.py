"""A plan, as `kvscope plan` prints it."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from profiler.analysis.plan import Candidate, PlanResult
from profiler.analysis.plan.rules import RulePick
from profiler.analysis.plan.search import UNKNOWN_CAPABILITY
from profiler.core.units import GB, GIB
from profiler.engines.registry import get_engine
from profiler.reporting.layout import Section, with_content
from profiler.reporting.text import UNKNOWN, numbered_remarks, show_value

_MOST_OPTIONS, _MOST_MISSES = 5, 3
_ABOUT_DETAILS = (
    "--emit writes the deployment. --details adds speed bounds and why cheaper machines fall "
    "short, and --rules what the rules of thumb would pick."
)


def plan_sections(plan: PlanResult, with_details: bool = True) -> list[Section]:
    plan_request, request = plan.plan_request, plan.plan_request.request
    title = (
        f"{request.model} on {get_engine(request.engine).title} {request.engine_version}: "
        f"{plan_request.concurrency:,} × {plan_request.length:,} tokens"
    )
    if plan_request.typical_length:
        title += f", and a context of {plan_request.context:,}"
    cheapest = {(each.offer.gpu, each.offer.gpu_count): each for each in reversed(plan.options)}
    shown = [
        each for each in plan.options if cheapest[each.offer.gpu, each.offer.gpu_count] is each
    ]
    numbered = list(enumerate(shown if with_details else shown[:_MOST_OPTIONS], start=1))
    first = shown[0].prediction if shown else None
    misses = _why_not(plan)
    if not with_details:
        misses = [] if shown else misses[-_MOST_MISSES:]
    sections = [
        _options(
            title, numbered, len(plan.options) - len(numbered), bool(plan_request.typical_length)
        ),
        _speeds(numbered if with_details else []),
        Section("Why not" if shown else f"Why not, for {title}", lines=misses),
        _rules(plan.rules, plan.misses if with_details else ()),
        Section("Warnings on the first option", lines=first.warnings if first else ()),
    ]
    opening = Section(_verdict(shown), lines=[*_caveats(plan), *plan.remedies])
    more = [] if with_details else [Section(_ABOUT_DETAILS)]
    return [opening, *with_content(sections), *more]


def _priced(candidate: Candidate) -> str:
    price = candidate.offer.usd_per_hour
    return candidate.offer.title + ("" if price is None else f" at ${price:,.2f}/h")


def _verdict(options: Sequence[Candidate]) -> str:
    if not options:
        return "Nothing on offer fits."
    best = options[0]
    least = "smallest" if best.offer.usd_per_hour is None else "cheapest"
    return f"The {least} that fits is {_priced(best)}, with {_pairs(best.settings.given())}."


def _caveats(plan: PlanResult) -> Iterator[str]:
    """What may change the purchase, and so cannot wait until after the tables."""
    if plan.options:
        cheaper = (m for m in plan.misses if m.offer.expense < plan.options[0].offer.expense)
        if relaxed := next((each for each in cheaper if each.fits_with), None):
            yield f"With {relaxed.fits_with}, {_priced(relaxed)} fits too."
    if other := plan.with_replicas:
        saving = "would be cheaper" if plan.options else "would fit"
        yield f"{_priced(other)} {saving}. Add --max-replicas {other.offer.replicas} to plan that."
    words = plan.plan_request.request.extra_args
    if flags := [each.partition("=")[0] for each in words if each.startswith("--")]:
        yield f"Not options of plan, and passed on to the engine: {' '.join(flags)}"


def _why_not(plan: PlanResult) -> list[str]:
    reasons = {each.why_not for each in plan.misses}
    if not plan.options and len(reasons) == 1 < len(plan.misses):
        return [f"Even on the largest machines: {reasons.pop()}"]
    return [f"{_priced(each)}: {each.why_not}" for each in plan.misses]


def _options(
    title: str, numbered: Sequence[tuple[int, Candidate]], hidden: int, is_typical: bool
) -> Section:
    has_replicas = any(candidate.offer.replicas > 1 for _, candidate in numbered)
    rows = [
        {
            "#": str(number),
            "instance": candidate.offer.instance or UNKNOWN,
            "GPUs": candidate.offer.cards,
            "replicas": str(candidate.offer.replicas) if has_replicas else UNKNOWN,
            "USD/h": UNKNOWN if price is None else f"{price:,.2f}",
            "requests": f"{int(candidate.requests):,}",
            "headroom": f"{candidate.headroom_bytes / GIB:,.1f} GiB",
        }
        for number, candidate in numbered
        for price in [candidate.offer.usd_per_hour]
    ]
    header = [name for name in (rows[0] if rows else "#") if any(r[name] != UNKNOWN for r in rows)]
    lines = [
        f"requests: how many of {'typical' if is_typical else 'full'} length fit in the KV cache "
        "in the worst case; max_num_seqs may admit fewer. headroom: what is left on each GPU.",
        *numbered_remarks(
            (number, UNKNOWN_CAPABILITY)
            for number, candidate in numbered
            if candidate.offer.gpu.compute_capability is None
        ),
        *_about_prices(numbered),
        *[f"Further options: {hidden}. --json lists them all."] * bool(hidden),
    ]
    texts = frozenset(index for index, name in enumerate(header) if name in ("instance", "GPUs"))
    cells = [[row[name] for name in header] for row in rows]
    return Section(f"Options for {title}", header or ["#"], cells, lines, texts)


def _about_prices(numbered: Sequence[tuple[int, Candidate]]) -> Iterator[str]:
    def source(candidate: Candidate) -> str:
        offer = candidate.offer
        if offer.usd_per_hour is None:
            return "The price is unknown."
        if offer.has_ec2_price:
            return f"EC2's on-demand price in us-east-1 on {offer.price_date}. SageMaker's differs."
        return f"Your price{f' of {offer.price_date}' if offer.price_date else ', undated'}."

    yield from numbered_remarks((n, source(each)) for n, each in numbered if each.offer.instance)


def _speeds(numbered: Sequence[tuple[int, Candidate]]) -> Section:
    given = [candidate.settings.given() for _, candidate in numbered]
    shared = (
        {k: v for k, v in given[0].items() if all(s.get(k) == v for s in given)} if given else {}
    )
    lines = [
        f"All: {_pairs(shared)}",
        "These are roofline bounds, and a real server is slower. first token: of one full-length "
        "prompt. tokens/s: for each request, with all at full length. A dash: the GPU's rate is "
        "unknown.",
    ]
    rows = [
        [
            str(number),
            _bound("≥ {:,.2f} s", candidate.bounds.min_first_token_s),
            _bound("≤ {:,.1f}", candidate.bounds.max_tokens_per_s),
            _pairs({name: value for name, value in own.items() if name not in shared}),
        ]
        for (number, candidate), own in zip(numbered, given, strict=True)
    ]
    header = ["#", "first token", "tokens/s", "settings"]
    if not any(row[-1] for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    texts = frozenset(range(3, len(header)))
    return Section("Speed bounds and settings", header, rows, lines, texts)


def _pairs(settings: dict[str, object]) -> str:
    return " ".join(f"{name}={show_value(value)}" for name, value in settings.items())


def _bound(pattern: str, value: float | None) -> str:
    return UNKNOWN if value is None else pattern.format(value)


def _rules(picks: Sequence[RulePick], shown_misses: Sequence[Candidate]) -> Section:
    """Each machine is explained once."""
    explained, lines = {each.offer for each in shown_misses}, []
    for (rule, size), group in groupby(picks, key=lambda each: (each.rule, each.size_bytes)):
        candidates = [each.candidate for each in group if each.candidate]
        start = f"{rule} = {size / GB:,.0f} GB"
        lines.append(
            f"{start} picks:" if candidates else f"{start}: nothing on offer is that large."
        )
        for candidate in candidates:
            verdict = (
                f"It holds {int(candidate.requests):,}."
                if candidate.has_room
                else "It falls short."
            )
            if not candidate.fits and candidate.offer not in explained:
                verdict += f" {candidate.why_not}"
            explained.add(candidate.offer)
            lines.append(f"• {_priced(candidate)}. {verdict}")
    return Section("Rules of thumb", lines=lines)

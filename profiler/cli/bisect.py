"""`kvscope bisect`."""

from typing import Annotated

from typer import Option

from profiler.cli.options import (
    GpuList,
    Json,
    MaxLoss,
    ScenarioFile,
    Simulate,
    SweepFolder,
    Thresholds,
    split_thresholds,
)
from profiler.cli.output import explain_resuming, print_json, print_sections, say
from profiler.core.errors import InputError


def bisect(
    scenario: ScenarioFile,
    good: Annotated[str, Option(metavar="VERSION", help="The base, such as 0.20.0.")],
    bad: Annotated[str, Option(metavar="VERSION", help="A later release that fails the gate.")],
    builds: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="What to try between them: versions with commas, or one build as in "
            "engine.install. Repeatable, oldest first. [default: the package index's releases]",
        ),
    ] = None,
    max_loss: MaxLoss = None,
    thresholds: Thresholds = None,
    out: SweepFolder = None,
    gpus: GpuList = None,
    simulate: Simulate = False,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="With --simulate: the GPU, such as h100.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the first release that fails the gate, and why. Run it again to resume.

    SCENARIO is a YAML file. Each release is compared with --good, as in `kvscope compare`. Both
    ends may also be builds as in engine.install, such as a nightly.
    """
    from profiler.api import bisection
    from profiler.reporting.bisection import bisection_as_json, bisection_sections, trial_as_json

    plan = bisection.plan_bisection(
        scenario,
        good,
        bad,
        out,
        builds=builds or (),
        max_loss=max_loss,
        thresholds=split_thresholds(thresholds),
    )
    with explain_resuming(plan.out):
        found = bisection.search(plan, gpus=gpus, simulate=simulate, gpu=gpu)
    say(f"Results are in {plan.out}")
    if as_json:
        for line in (*map(trial_as_json, found.trials), bisection_as_json(found)):
            print_json(line)
    else:
        print_sections(bisection_sections(found))
    if found.first_bad is None:
        raise InputError(
            "--bad passes the gate, so there is nothing to find. Give a later release, "
            "or a stricter --max-loss or --threshold."
        )

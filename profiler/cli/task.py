"""`kvscope task`: what one task of a cluster's job runs."""

import tempfile
from dataclasses import replace
from pathlib import Path

import click

from profiler.cli.measuring import conclude, measure_plan
from profiler.cli.output import PATH, say
from profiler.core.errors import InputError, MachineError
from profiler.core.figures import Outcome


@click.command(hidden=True)
@click.argument("path", type=PATH, metavar="ORDER")
@click.option("--out", type=PATH, required=True)
@click.option("--batch", type=click.IntRange(min=0), required=True)
@click.option("--index", type=click.IntRange(min=0), required=True)
@click.option("--mark-done", is_flag=True, help="Leave a file beside the order on success.")
def task(path: Path, out: Path, batch: int, index: int, mark_done: bool) -> None:
    """Measure one share of what `kvscope submit` ordered."""
    from profiler.capture.devices import find_machine
    from profiler.cluster.order import read_order
    from profiler.cluster.slurm import done_marker
    from profiler.estimate import load_calibration
    from profiler.runner.plan import Shard, plan_sweep

    order, machine = read_order(path), find_machine()
    if batch >= len(order.batches) or index >= order.batches[batch].tasks:
        raise InputError(f"{path} has no task {index} in batch {batch}. Submit the scenario again.")
    wanted = order.batches[batch].gpus
    if 0 < len(machine.devices) < wanted:
        raise MachineError(f"The job asked for {wanted} GPUs, and got fewer. Check its resources.")
    if wanted and not machine.devices:
        say("The job asked for GPUs, but NVML shows none, so these runs measure the CPU.")
    with tempfile.TemporaryDirectory(prefix="kvscope-") as scratch:
        constants = Path(scratch, "calibration.json")
        constants.write_text(order.calibration or "", "utf-8")
        calibration = load_calibration(constants) if order.calibration else None
        plan = plan_sweep(order.scenario(batch, Path(scratch)), machine, calibration)
        share = replace(plan.only(Shard(index, order.batches[batch].tasks)), is_shard=True)
        records = measure_plan(share, out, as_json=True)
    conclude(records, out, as_json=True)
    if late := [each for each in records if each.outcome is Outcome.TIMEOUT]:
        raise MachineError(f"Run {late[0].id} timed out. {late[0].reason}")
    answers = [each for each in records if not each.search or each.search.conclusion]
    if len(answers) < len(share.runs):
        raise MachineError("Another kvscope is measuring this task's runs. Submit again after it.")
    if mark_done:
        done_marker(path.parent, batch, index).touch()

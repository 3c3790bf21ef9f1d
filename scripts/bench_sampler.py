"""Measure the sampler's rate and CPU share on 8 stand-in GPUs whose memory keeps changing.

Run `python scripts/bench_sampler.py` in a checkout; it needs a C compiler. It exits 1 on a miss.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median

import psutil

from profiler.capture.process import KeptProcess
from profiler.capture.sampler.client import Sampler
from profiler.core.machine import Device
from profiler.core.units import GIB, MIB, format_bytes

DEVICES = 8
CHANGE_PERIOD_S = 0.05
LEAST_RATE_HZ = 95.0
MOST_CPU_SHARE = 0.03


@dataclass(frozen=True)
class Trial:
    rate_hz: float
    cpu_share: float
    largest_gap_s: float
    file_bytes: int


def run_trial(folder: Path, seconds: float) -> Trial:
    nvml = import_module("tests.support.nvml").StandInNvml.create(folder, DEVICES)
    os.environ.update(nvml.env)
    devices = [Device(uuid=gpu.uuid, name=gpu.name, visible_as=gpu.uuid) for gpu in nvml.devices]
    path = folder / "samples.csv"
    with (
        Sampler(devices, path, time.monotonic()) as sampler,
        KeptProcess(["sleep", "infinity"], os.environ, grace_s=1) as server,
        server.output,
    ):
        if sampler.pid is None:
            sys.exit(" ".join(sampler.summary().errors))
        sampler.watch(server.keeper_pid)
        for gpu in nvml.devices:
            gpu.set_processes({server.pid: GIB})
        process = psutil.Process(sampler.pid)
        started, cpu_before_s = time.monotonic(), sum(process.cpu_times()[:2])
        while time.monotonic() - started < seconds:
            for gpu in nvml.devices:
                gpu.add_used(32 * MIB)
            time.sleep(CHANGE_PERIOD_S)
        cpu_share = (sum(process.cpu_times()[:2]) - cpu_before_s) / (time.monotonic() - started)
    summary = sampler.summary()
    errors = [*summary.errors, *(error for device in summary.devices for error in device.errors)]
    if errors or summary.rate_hz is None or summary.largest_gap_s is None:
        sys.exit(f"Sampling failed. {' '.join(errors)}")
    return Trial(summary.rate_hz, cpu_share, summary.largest_gap_s, path.stat().st_size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="length of a trial")
    parser.add_argument("--trials", type=int, default=3, help="the median is judged")
    options = parser.parse_args()
    if options.seconds <= 0 or options.trials <= 0:
        parser.error("--seconds and --trials must be above 0")
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the stand-in is in tests/

    print(f"{DEVICES} devices, each changing {1 / CHANGE_PERIOD_S:.0f} times a second.")
    print("The binding is the real one, but the NVML library is a stand-in:")
    print("the time that a real driver takes to answer is not in these figures.")
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}\n")
    trials = []
    for _ in range(options.trials):
        with tempfile.TemporaryDirectory() as folder:
            trial = run_trial(Path(folder), options.seconds)
        trials.append(trial)
        print(
            f"{trial.rate_hz:5.1f} Hz, {trial.cpu_share:.1%} of a core, largest gap "
            f"{trial.largest_gap_s * 1000:.0f} ms, file {format_bytes(trial.file_bytes)}"
        )
    rate_hz = median(trial.rate_hz for trial in trials)
    cpu_share = median(trial.cpu_share for trial in trials)
    met = rate_hz >= LEAST_RATE_HZ and cpu_share <= MOST_CPU_SHARE
    print(
        f"\nMedian: {rate_hz:.1f} Hz at {cpu_share:.1%} of a core. The target, at least "
        f"{LEAST_RATE_HZ:.0f} Hz within {MOST_CPU_SHARE:.0%}, is {'met' if met else 'missed'}."
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())

"""The machines that a plan chooses from: instances to rent, or GPUs that the user has.

`instances.csv` has EC2's on-demand prices in us-east-1. docs/planning.md credits its sources.
"""

import csv
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from profiler.core.errors import InputError, did_you_mean
from profiler.core.units import GIB
from profiler.hardware.gpus import MOST_GPUS as MOST_GPUS
from profiler.hardware.gpus import Gpu, catalogue, find_gpu, split_count

_USUAL_MOST_GPUS = 8


class Offer(NamedTuple):
    gpu: Gpu
    gpu_count: int
    instance: str | None = None
    """None for GPUs that the user has."""
    usd_per_hour: float | None = None
    price_date: str | None = None
    has_ec2_price: bool = False
    replicas: int = 1
    """How many such machines, each with a server of its own. The price is for all of them."""

    def times(self, replicas: int) -> "Offer":
        price = self.usd_per_hour and round(self.usd_per_hour * replicas / self.replicas, 6)
        return self._replace(replicas=replicas, usd_per_hour=price)

    @property
    def cards(self) -> str:
        return f"{self.gpu_count} × {self.gpu.name}"

    @property
    def machine(self) -> str:
        return f"{self.instance} ({self.cards})" if self.instance else self.cards

    @property
    def title(self) -> str:
        return self.machine if self.replicas == 1 else f"{self.replicas} replicas of {self.machine}"

    @property
    def marketed_bytes(self) -> int:
        """As someone with a rule of thumb would count it."""
        marketed = self.gpu.marketed_gb
        return self.gpu_count * (marketed * GIB if marketed else self.gpu.total_bytes)

    @property
    def expense(self) -> tuple[bool, float, int, int, int]:
        """An unknown price comes last."""
        return (
            self.usd_per_hour is None,
            self.usd_per_hour or 0,
            self.gpu_count * self.replicas,
            self.gpu.total_bytes,
            self.gpu_count,
        )


class Hardware(NamedTuple):
    instances: Sequence[Offer]
    own_gpus: Sequence[Gpu] = ()
    """Those that the user has described, which win over the catalogue's."""

    def gpu_named(self, name: str) -> Gpu:
        described = {plain_name(each.name): each for each in self.own_gpus}
        found = described.get(plain_name(name)) or find_gpu(name)
        gpu = described.get(plain_name(found.name), found)
        return gpu if gpu.total_bytes else find_gpu(gpu.name)  # which says that its size is unknown

    def matching(self, patterns: Iterable[str]) -> list[Offer]:
        """`g5.xlarge`, `g5` or `p*`."""
        chosen: dict[Offer, None] = {}
        names = {(each.instance or "").lower(): each for each in self.instances}
        for pattern in patterns:
            wanted = pattern.strip().lower()
            forms = [wanted] if wanted in names else [wanted.removeprefix("ml."), f"{wanted}.*"]
            found = [names[n] for n in names if any(n == f or fnmatchcase(n, f) for f in forms)]
            if not found:
                raise InputError(f"No instance matches '{pattern}'. {did_you_mean(wanted, names)}")
            chosen |= dict.fromkeys(found)
        return list(chosen)

    def owned(self, text: str) -> list[Offer]:
        """`h100` is up to 8 of them, and `2xh100` up to 2."""
        given, name = split_count(text)
        most = given or _USUAL_MOST_GPUS
        counts = sorted({most, *(2**power for power in range(most.bit_length()))})
        return [Offer(self.gpu_named(name), count) for count in counts]


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def shipped_hardware() -> Hardware:
    gpus = {each.name: each for each in catalogue()}
    with Path(__file__).with_name("instances.csv").open(newline="", encoding="utf-8") as file:
        instances = [
            Offer(
                gpus[row["gpu"]],
                int(row["gpu_count"]),
                row["instance"],
                float(row["usd_per_hour"]) if row["usd_per_hour"] else None,
                row["price_date"] or None,
                has_ec2_price=bool(row["usd_per_hour"]),
            )
            for row in csv.DictReader(file)
        ]
    return Hardware(instances)

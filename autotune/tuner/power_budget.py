"""Shares out a total of watts for one node through its caps."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from autotune.errors import InputError, MachineError
from autotune.hardware.effects import Cap
from autotune.hardware.knobs import Range, Setting, Value, knobs_with, tidy
from autotune.runners.machine import Machine
from autotune.space.space import Space, thinned
from autotune.tuner.available import AvailableSpace

CAPS = {name: cap.domain for name, cap in knobs_with(Cap).items()}
"""With the kind of energy domain that each one limits."""
GPU_CAP = next(name for name, domain in CAPS.items() if domain == "gpu")
WITHOUT_A_CAP = "Name the other caps in --space, and give the budget that is left for them."


@dataclass(frozen=True)
class Budget:
    """A total of watts, and the caps that share it."""

    watts: float
    ranges: Mapping[str, Range]
    counts: Mapping[str, int]
    uncapped_w: float
    """What the metered parts without a cap draw."""

    @classmethod
    def of(cls, watts: float, ranges: Mapping[str, Range], draws_w: Mapping[str, float]) -> "Budget":
        """Build the budget for a node whose metered parts draw this much. Raises if it cannot be kept."""
        counts = {
            name: sum(domain.startswith(kind) for domain in draws_w) for name, kind in CAPS.items() if name in ranges
        }
        if not (counts := {name: count for name, count in counts.items() if count}):
            raise MachineError(
                "A power budget needs a cap on a metered device. `autotune doctor` shows what is missing."
            )
        uncapped_w = sum(
            w for domain, w in draws_w.items() if not domain.startswith(tuple(CAPS[name] for name in counts))
        )
        budget = cls(watts, {name: ranges[name] for name in counts}, counts, uncapped_w)
        if watts < (least_w := budget.total_w({name: known.values[0] for name, known in budget.ranges.items()})):
            raise InputError(f"{watts:g} W is below this node's minimum of {math.ceil(least_w)} W. Raise the budget.")
        return budget

    def total_w(self, split: Setting) -> float:
        """Add up the most that the node may draw under a split."""
        return self.uncapped_w + sum(
            count * float(split.get(name, self.ranges[name].start)) for name, count in self.counts.items()
        )

    def splits(self) -> list[Setting]:
        """List the splits that leave no watt unused and raise no cap: each device in turn takes what is left."""
        axes = {
            n: thinned([v for v in r.values if float(v) <= float(r.start)] or r.values[:1], 12)
            for n, r in self.ranges.items()
        }
        found: dict[object, Setting] = {}
        for last in axes:
            for values in itertools.product(*(values if name != last else [0] for name, values in axes.items())):
                split: dict[str, Value] = dict(zip(axes, values, strict=True))
                left_w = (self.watts - self.total_w(split)) / self.counts[last]
                if left_w >= (low_w := float(axes[last][0])) - 1e-9:
                    split[last] = tidy(min(float(axes[last][-1]), max(low_w, math.floor(left_w))))
                    found[tuple(split.values())] = split
        fullest_w = max(map(self.total_w, found.values()))
        return [split for split in found.values() if self.total_w(split) >= fullest_w - sum(self.counts.values())]

    def note(self, split: Setting) -> str:
        """Say in a sentence how much of the budget a split takes."""
        uncapped = f", of which {self.uncapped_w:.0f} W is the measured draw of parts without a cap"
        uncapped = uncapped if self.uncapped_w else ""
        return f"The caps add up to {self.total_w(split):.0f} W of the {self.watts:g} W budget{uncapped}."


def space_under(watts: float, machine: Machine, available: AvailableSpace) -> AvailableSpace:
    """Hold the machine to a budget from now on. Its start becomes the most even split, and its space the others."""
    usable = {name: known for name, known in machine.ranges.items() if name in available.space.knobs}
    if available.refusal:
        raise MachineError(f"A power budget must set caps. {available.refusal}")
    metered = [name for name, kind in CAPS.items() if any(domain.startswith(kind) for domain in machine.domains)]
    if not available.named and (refused := [n for n in metered if n in machine.ranges and n not in usable]):
        raise MachineError(f"The budget cannot be kept without {refused[0]}. {WITHOUT_A_CAP}")
    for name, (low, high) in (machine.guard.bounds if machine.guard else {}).items():
        if name in usable:
            allowed = tuple(value for value in usable[name].values if low <= float(value) <= high)
            usable[name] = replace(usable[name], values=allowed)
    budget = Budget.of(watts, usable, dict.fromkeys(machine.domains, 0.0))

    def unevenness(split: Setting) -> float:
        shares = [float(split[name]) / float(known.start) for name, known in budget.ranges.items()]
        return max(shares) - min(shares)

    machine.underlay = even = min(splits := budget.splits(), key=unevenness)
    ranges = {name: replace(known, start=even.get(name, known.start)) for name, known in available.space.ranges.items()}
    space = Space.of({**available.space.start, **even}, ranges, splits)
    has_several_gpus = budget.counts.get(GPU_CAP, 0) > 1
    caps = [*available.space.values(GPU_CAP), available.space.start[GPU_CAP]] if has_several_gpus else []
    caps = [cap for cap in caps if float(cap) <= float(available.space.start[GPU_CAP])]
    found = {name: machine.ranges[name].start for name in even}
    return replace(available, space=space, named=True, found_caps=found, budget_caps=caps)

"""Splits a power budget over unequal modules so that all run at one pace, after He et al. (2021)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from autotune.errors import InputError
from autotune.store.modules import Draw, Profile, Span
from autotune.store.recommendation import Recommendation


@dataclass(frozen=True)
class Allocation:
    """The common frequency that a budget allows in one region, and the caps that give it."""

    alpha: float
    """Where the frequency lies between the lowest (0) and the highest (1)."""
    frequency_mhz: float
    slowest_with_equal_shares_mhz: float
    caps_w: dict[str, tuple[float, float]]
    """For each module, the CPU's and the DRAM's."""


def _at(span: Span, alpha: float) -> float:
    return span[0] + alpha * (span[1] - span[0])


def _in_watts(ratios: Draw, mean_w: Draw) -> Draw:
    return Draw.of([ratio * watts for ratio, watts in zip(ratios.figures, mean_w.figures, strict=True)])


def allocate(budget_w: float, modules: Mapping[str, Draw], draw: Draw, frequency_mhz: Span) -> Allocation:
    """Find the highest frequency at which all modules fit in the budget, taking power as linear in frequency."""
    watts = {name: _in_watts(ratios, draw) for name, ratios in modules.items()}
    totals_w = [(own.cpu[0] + own.dram[0], own.cpu[1] + own.dram[1]) for own in watts.values()]
    least_w = math.fsum(low_w for low_w, _ in totals_w)
    most_w = math.fsum(high_w for _, high_w in totals_w)
    if budget_w < least_w:
        raise InputError(f"{budget_w:g} W is below the minimum of {math.ceil(least_w)} W for these modules. Raise it.")
    alpha = 1.0 if budget_w >= most_w else (budget_w - least_w) / (most_w - least_w)
    equal_share_w = budget_w / len(totals_w)
    equal_alphas = [(equal_share_w - low_w) / (high_w - low_w) for low_w, high_w in totals_w if high_w > low_w]
    slowest_alpha = max(0, min([1, *equal_alphas]))
    caps_w = {name: (_at(own.cpu, alpha), _at(own.dram, alpha)) for name, own in watts.items()}
    return Allocation(alpha, _at(frequency_mhz, alpha), _at(frequency_mhz, slowest_alpha), caps_w)


def plan_regions(budget_w: float, modules: Mapping[str, Draw], profile: Profile) -> dict[str, Allocation]:
    """Allocate the budget for each region of a job."""
    return {name: allocate(budget_w, modules, draw, profile.frequency_mhz) for name, draw in profile.regions.items()}


def _node_caps_w(plan: Allocation, node: str) -> dict[str, int]:
    """Average the caps of a node's modules, because one value of a knob holds for all of its sockets."""
    own = [caps_w for name, caps_w in plan.caps_w.items() if node in (name, name.partition("/")[0])]
    if not own:
        raise InputError(f"No module is named {node} or {node}/N. Name this node's with --node.")
    means_w = {"cpu_cap_w": fmean(cpu_w for cpu_w, _ in own), "dram_cap_w": fmean(dram_w for _, dram_w in own)}
    return {knob: math.floor(watts) for knob, watts in means_w.items() if watts >= 1}


def share_of_node(
    plans: Mapping[str, Allocation], node: str, budget_w: float, hardware: dict[str, str]
) -> Recommendation:
    """Turn one node's part of a plan into a recommendation. Outside any region, each cap is at its lowest."""
    by_region = {region: _node_caps_w(plan, node) for region, plan in plans.items()}
    lowest: dict[str, int] = {}
    for caps_w in by_region.values():
        for knob, watts in caps_w.items():
            lowest[knob] = min(watts, lowest.get(knob, watts))
    fields = {
        "verdict": "advice",
        "setting": lowest,
        "regions": by_region if len(by_region) > 1 else {},
        "power_budget_w": budget_w,
        "hardware": hardware,
        "notes": [f"The share of {node}, estimated from a profile."],
    }
    return Recommendation.model_validate(Recommendation.untuned(node, "time").as_json() | fields)

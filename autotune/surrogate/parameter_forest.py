"""A forest from a job's first window to its physical parameters, learnt on other machines.

Its trees are kept as plain numbers: the prior that ships is such a forest. A leaf holds the mean and the deviation of
at least five jobs' parameters. Where a counter is missing, a job goes down both branches.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.hardware.effects import Clock, CoreCap
from autotune.hardware.knobs import knobs_with
from autotune.surrogate import physics
from autotune.surrogate.data import Array, Experience, Situation

Node = dict[str, Any]
_TREES = 12
_SMALLEST_LEAF = 5
_COUNTERS = {
    "gpu": (
        "gpu_busy",
        "mem_busy",
        "sm_active",
        "sm_occupancy",
        "tensor_active",
        "dram_active",
        "fp32_active",
        "fp64_active",
    ),
    "cpu": ("cpu_busy",),
}


def features_of(situation: Situation, part: str) -> dict[str, float]:
    """Return the forest's inputs for a first window: only quantities that mean the same on every machine."""
    counters = situation.counters
    features = {name: counters[name] for name in _COUNTERS[part] if name in counters}
    if (load := situation.load(part)) is not None:
        features["load"] = load
    if part == "cpu" and (instructions := counters.get("instructions_per_s")):
        for name in ("cycles", "cache_misses"):
            if f"{name}_per_s" in counters:
                features[f"{name}_per_instruction"] = counters[f"{name}_per_s"] / instructions
    has_clock = any(name in situation.limits for name in knobs_with(Clock, part))
    has_cap = any(name in situation.limits for name in knobs_with(CoreCap, part))
    if has_clock != has_cap:
        features["clock_knob"] = 1.0 if has_clock else 0.0  # a cap's curve pins down other parameters than a clock's
    return features


def grow(experiences: Sequence[Experience], part: str) -> list[Node]:
    """Fit a forest to the studies' parameters. Every machine weighs the same, and so does every family on it."""
    known = [e for e in experiences if e.parameters.get(part, {}).keys() == physics.PARAMETERS.keys()]
    if not known:
        return []
    from sklearn.ensemble import RandomForestRegressor  # slow to import, and an empty store does not need it

    rows = [features_of(e.situation, part) for e in known]
    names = sorted({name for row in rows for name in row}) or ["load"]
    features = np.array([[row.get(name, np.nan) for name in names] for row in rows], dtype=np.float32)
    parameters = np.array([[e.parameters[part][name] for name in physics.PARAMETERS] for e in known])
    relatives = Counter((e.machine, e.family) for e in known)
    families = Counter(machine for machine, _ in relatives)
    weights = np.array([1 / relatives[e.machine, e.family] / families[e.machine] for e in known])
    forest = RandomForestRegressor(
        _TREES, max_depth=4, min_samples_leaf=_SMALLEST_LEAF, max_features=0.6, bootstrap=False, random_state=0
    )
    forest.fit(features, parameters / physics.expected(part)[1], sample_weight=weights)

    def export(tree: Any, node: int, members: NDArray[np.bool_]) -> Node:
        member_weights = np.where(members, weights, 0)
        weight = round(float(member_weights.sum()), 4)
        if tree.children_left[node] < 0:
            mean = np.average(parameters, axis=0, weights=member_weights)
            deviation = np.sqrt(np.average((parameters - mean) ** 2, axis=0, weights=member_weights))
            return {"weight": weight, "mean": mean.round(2).tolist(), "deviation": deviation.round(2).tolist()}
        column, threshold = features[:, tree.feature[node]], float(tree.threshold[node])
        left = np.where(np.isnan(column), bool(tree.missing_go_to_left[node]), column <= threshold)
        below = export(tree, tree.children_left[node], members & left)
        above = export(tree, tree.children_right[node], members & ~left)
        # A split of "has this counter" from "lacks it" says nothing about a job, so it has no threshold.
        split = {"feature": names[tree.feature[node]], "threshold": round(threshold, 3)} if threshold < 1e30 else {}
        return {"weight": weight, **split, "below": below, "above": above}

    return [export(tree.tree_, 0, np.full(len(known), True)) for tree in forest.estimators_]


def machines_behind(trees: Sequence[Node]) -> float:
    """Return the number of machines that a forest was grown on."""
    return float(trees[0]["weight"]) if trees else 0.0


def _leaves(node: Node, features: Mapping[str, float], share: float) -> Iterator[tuple[float, Node]]:
    if "mean" in node:
        yield share, node
    elif node.get("feature") in features:
        yield from _leaves(
            node["below" if features[node["feature"]] <= node["threshold"] else "above"], features, share
        )
    else:
        branches = (node["below"], node["above"])
        for branch in branches:
            yield from _leaves(branch, features, share * branch["weight"] / sum(b["weight"] for b in branches))


def draw(trees: Sequence[Node], situation: Situation, part: str, noise: Array, rng: np.random.Generator) -> Array:
    """Draw one row of parameters from the job's leaves for each row of standard normal `noise`."""
    features = features_of(situation, part)
    shares, leaves = zip(*(leaf for tree in trees for leaf in _leaves(tree, features, 1 / len(trees))), strict=True)
    chosen = rng.choice(len(leaves), len(noise), p=np.array(shares) / sum(shares))
    means, deviations = (np.array([leaf[key] for leaf in leaves])[chosen] for key in ("mean", "deviation"))
    # A few machines cannot show how much machines differ, so a share of the prior's own spread stays.
    return np.asarray(means + noise * np.hypot(deviations, 0.5 * physics.expected(part)[1]))

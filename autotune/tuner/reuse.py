"""The one rule for when a stored result answers a request, so that no search is needed."""

from collections.abc import Sequence

from autotune.hardware.knobs import Setting
from autotune.search.goal import Goal
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from autotune.tuner.available import AvailableSpace

_SAME_STATIC_POWER = 0.1  # of the node's power


def answers(
    earlier: Recommendation, identity: Identity, available: AvailableSpace, goal: Goal, failed: Sequence[Setting] = ()
) -> bool:
    """Tell whether an earlier result of the same study needs only a fresh check. Any other is only a prior."""
    is_settled = earlier.confirmed if earlier.conclusive is None else earlier.conclusive
    if not is_settled or not earlier.baseline or earlier.setting in failed or goal.constraints:
        return False
    space, node_w = available.space, earlier.baseline.power_w + goal.static_w
    return (
        earlier.origin.software == identity.origin.software
        and (earlier.start, earlier.found_caps) == (space.start, available.found_caps)
        and earlier.max_slowdown == goal.max_slowdown
        and abs(earlier.static_power_w - goal.static_w) <= _SAME_STATIC_POWER * node_w
        and space.admits(earlier.setting)
        and all(earlier.searched.get(name, 0) >= len(space.values(name)) for name in space.knobs)
    )

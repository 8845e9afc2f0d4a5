"""Decides what the node draws beyond the metered parts: the user's word, else what a node meter shows."""

from dataclasses import replace

from autotune.measure.node import NodeDraw
from autotune.measure.observer import Observer
from autotune.runners.machine import Machine
from autotune.search.goal import Goal


class StaticPower:
    """Watches the node meter from its creation on, unless the goal states the watts."""

    def __init__(self, goal: Goal, machine: Machine, observer: Observer) -> None:
        self._goal, self._observer = goal, observer
        self._draw: NodeDraw | None = None
        if not (goal.static_source or goal.static_w) and (meter := machine.node_meter()):
            self._draw = NodeDraw(meter, observer.energy, observer.clock, machine.neighbours)
            observer.on_look.append(self._draw.poll)

    @property
    def trouble(self) -> str | None:
        """Why a node meter that is there gives no estimate."""
        return self._draw.trouble if self._draw else None

    def await_estimate(self) -> None:
        """Watch the job for the few seconds that a first estimate takes."""
        while self._draw and self._draw.pending:
            self._observer.look()

    def goal(self, nodes: float) -> Goal:
        """Return the goal with the latest estimate, for a job on this many nodes that are alike."""
        if not self._draw or (share_w := self._draw.share_w()) is None:
            return self._goal
        return replace(self._goal, static_w=round(share_w * nodes), static_source="node meter")

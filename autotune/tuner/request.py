"""What a user asks of a search, and the identity under which it is stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune.job.target import Target
from autotune.measure.steps import Steps
from autotune.runners.machine import Machine
from autotune.search.goal import Goal
from autotune.secrets import redact
from autotune.space.space import Space
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity, Origin, Software, digest_of

_FRAMEWORK_VARIABLES = (
    "XLA_",
    "TF_GPU_",
    "TF_XLA_",
    "TF_FORCE_GPU",
    "TF_ENABLE_",
    "PYTORCH_CUDA_ALLOC",
    "KERAS_BACKEND",
)


@dataclass(frozen=True)
class Request:
    workload: str
    fingerprint: str
    command: list[str] = field(default_factory=list)
    name: str | None = None
    """The user's name for the job, which stands for its content and for the shapes that are seen."""
    goal: Goal = field(default_factory=Goal)
    sampler: str = "surrogate"
    trials: int | None = None
    seed: int | None = None
    power_budget_w: float | None = None
    shapes: Sequence[str] = ()
    """Those that the job states."""

    @classmethod
    def of(cls, target: Target, **options: Any) -> "Request":
        return cls(target.label, target.fingerprint(), target.shown, **options)

    def identity(self, machine: Machine, steps: Steps) -> Identity:
        variables = {name: redact(value) for name, value in os.environ.items() if name.startswith(_FRAMEWORK_VARIABLES)}
        return Identity(
            workload=self.name or self.workload,
            fingerprint=digest_of(self.name) if self.name else self.fingerprint,
            shapes=[*self.shapes, *([] if self.name else steps.step_shapes[:50])],
            hardware=machine.hardware,
            energy_source=machine.source,
            objective=self.goal.label + (f"-under-{self.power_budget_w:g}W" if self.power_budget_w else ""),
            command=self.command,
            origin=Origin(
                software=Software(driver=machine.found.driver, frameworks=steps.frameworks, variables=variables)
            ),
        )

    def is_answered_by(self, earlier: Recommendation, identity: Identity, space: Space) -> bool:
        """Whether an earlier result of the same study may be applied unsearched. Any other is only a prior."""
        return (
            earlier.verdict != "advice"
            and (earlier.confirmed if earlier.conclusive is None else earlier.conclusive)
            and (earlier.origin.software, earlier.start) == (identity.origin.software, space.start)
            and earlier.max_slowdown == self.goal.max_slowdown
            and earlier.setting in space
            and all(earlier.searched.get(name, 0) >= len(space.values(name)) for name in space.knobs)
        )

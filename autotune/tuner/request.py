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
    """Which job is to be tuned, for what goal, and how."""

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
        """Build the request for a script or a command."""
        return cls(target.label, target.fingerprint(), target.shown, **options)

    @property
    def is_plain(self) -> bool:
        """Whether the user leaves the choice and the number of trials to us."""
        return self.sampler == "surrogate" and not self.trials and self.power_budget_w is None

    def identity(self, machine: Machine, steps: Steps) -> Identity:
        """Return what names this job's study on a machine."""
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

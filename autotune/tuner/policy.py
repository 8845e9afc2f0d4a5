"""How much a tuning may spend on trials and on its proof. Another way is one subclass, passed to `tune_session`."""

from collections.abc import Sequence

from autotune.hardware.knobs import Setting
from autotune.search.confirm import Confirmation, Correction, Measure, confirm
from autotune.search.goal import Goal
from autotune.search.reference import StartChecks
from autotune.search.sampler import long_run
from autotune.search.stopping import StoppingRule
from autotune.search.strategy import SearchStrategy
from autotune.tuner.outcome import Outcome


class Policy:
    """The policy for tuning before a long run, where a trial costs only the user's patience."""

    checks = StartChecks(first=1, longest=4, while_drifting=1)

    def __init__(self, stopping_rules: Sequence[StoppingRule] = ()) -> None:
        self.stopping_rules = stopping_rules

    def payoff(self) -> float:
        """Estimate how many windows' worth of work will run under the result."""
        return long_run()

    def prove(self, measure: Measure, setting: Setting, goal: Goal, correction: Correction) -> Confirmation:
        """Confirm a search's winner."""
        return confirm(measure, setting, goal, correction)

    def review(
        self, outcome: Outcome, strategy: SearchStrategy, confirmation: Confirmation | None, goal: Goal
    ) -> Outcome:
        """Have the last word on a search's outcome."""
        return outcome

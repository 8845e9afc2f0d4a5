"""How a search chooses its settings. A new way is one subclass of `SearchStrategy`, passed to `Search`."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

from autotune.hardware.knobs import Setting
from autotune.measure.reading import Reading
from autotune.search.evidence import goes_as_far, ruled_out
from autotune.search.goal import Goal
from autotune.space.space import Space, key_of
from autotune.surrogate.data import Observation

_HOPELESS_SLOWDOWN = 0.4  # two steps of such a trial tell enough


class SearchStrategy(ABC):
    """Proposes settings, hears what they gave, and names the best. Only `ask` has to be written."""

    def __init__(self, space: Space, goal: Goal, baseline: Reading) -> None:
        self.space, self.goal, self.baseline = space, goal, baseline
        self.observations: list[Observation] = []
        self.failed: list[Setting] = []
        self.default_trials = len(space.settings)
        """The most trials, the baseline included, where the user names no number."""
        self.trials_left = math.inf
        """How many more the search will make at most."""
        self._barred: list[Setting] = []

    @abstractmethod
    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        """Return the next setting to try, or None when none is left. Other workers are measuring those `taken`."""

    def tell(self, setting: Setting, observation: Observation | None) -> None:
        """Take in a result; None means that the job failed. The setting need not have been asked for."""
        if observation:
            self.observations.append(observation)
        else:
            self.failed.append(setting)

    def revise(self, before: Sequence[Observation], after: Sequence[Observation]) -> None:
        """Replace some observations by better estimates of the same trials."""
        revised = dict(zip(map(id, before), after, strict=True))
        self.observations = [revised.get(id(seen), seen) for seen in self.observations]

    def bar(self, setting: Setting, safe_share: float = 1) -> None:
        """Take a setting out of the running, and all that go further than `safe_share` of the way to it.

        The way is counted in reciprocals, as time follows a clock's period.
        """
        start = self.space.start
        edge = {
            name: 1 / ((1 - safe_share) / float(start[name]) + safe_share / value)
            for name, value in setting.items()
            if not isinstance(value, str) and name in start
        }
        beyond = [each for each in self._on_offer() if edge and safe_share < 1 and goes_as_far(each, edge, start)]
        self._barred.extend([setting, *beyond])

    def _on_offer(self) -> Sequence[Setting]:
        """List the settings that `best` may return."""
        return [seen.setting for seen in self.observations]

    def is_done(self) -> bool:
        """Tell whether no further trial is wanted."""
        return 1 + len(self.observations) + len(self.failed) >= min(self.default_trials, self.space.size)

    def best(self) -> Setting:
        """Return the setting to recommend if the search ended now. It is empty for the start."""
        return self.best_for(self.goal)[0]

    def best_for(self, goal: Goal) -> tuple[Setting, float]:
        """Return the setting that the trials favour under any goal, and the ratio of that goal's objective."""
        usable = self.usable([seen.setting for seen in self.observations])
        costs = [
            (seen.setting, math.exp(goal.log_cost(self.baseline, seen.log_time, seen.log_power)))
            for seen in self.observations
            if seen.setting in usable and goal.allows(self.baseline, seen.log_time, seen.log_power)
        ]
        return min([({}, 1.0), *costs], key=lambda each: each[1])

    @property
    def hopeless_s(self) -> float:
        """The time of a step at which a trial is not worth measuring to its end."""
        limit = self.goal.max_slowdown
        slowdown = _HOPELESS_SLOWDOWN if limit is None else min(_HOPELESS_SLOWDOWN, 2 * limit + 0.1)
        return (1 + slowdown) * self.baseline.time_s

    def cost_of(self, observation: Observation) -> float:
        """Return the objective's ratio to the start."""
        return math.exp(self.goal.log_cost(self.baseline, observation.log_time, observation.log_power))

    def usable(self, settings: Sequence[Setting]) -> list[Setting]:
        """Keep the settings that are neither barred nor in a region where the job fails."""
        out = ruled_out(settings, self.failed, [seen.setting for seen in self.observations], self.space.start)
        return [setting for setting, bad in zip(settings, out, strict=True) if not bad and setting not in self._barred]

    def untried(self, settings: Sequence[Setting], taken: Sequence[Setting] = ()) -> list[Setting]:
        """Keep the usable settings that nobody has measured or is measuring."""
        done = {key_of(setting) for setting in ({}, *taken, *(seen.setting for seen in self.observations))}
        return [setting for setting in self.usable(settings) if key_of(setting) not in done]


class ListStrategy(SearchStrategy):
    """Measures the given settings in their order, each to its end, and skips those that are known to fail."""

    def __init__(self, space: Space, goal: Goal, baseline: Reading, settings: Sequence[Setting]) -> None:
        super().__init__(space, goal, baseline)
        self._waiting = list(reversed(settings))
        self.default_trials = sys.maxsize

    @property
    def hopeless_s(self) -> float:
        return math.inf

    def ask(self, taken: Sequence[Setting] = ()) -> Setting | None:
        while self._waiting:
            if self.usable([setting := self._waiting.pop()]):
                return setting
        return None

    def is_done(self) -> bool:
        return not self._waiting

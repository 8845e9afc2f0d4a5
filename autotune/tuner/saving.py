"""Estimates what a real run has saved against running untuned."""

from autotune.measure.observer import Observer
from autotune.store.recommendation import Recommendation
from autotune.store.runs import Saving


class SavingEstimate:
    """Credits each step with what the result in force saves, and debits the cost of each search."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._total: Saving | None = None
        self._of_a_step, self._credited_work = Saving(), 0.0

    @property
    def work(self) -> float:
        """All that the job has done so far."""
        return sum(pace.work for pace in self._observer.paces.values())

    def begin(self, result: Recommendation, since_work: float) -> None:
        """Count on a result, from where its search began: its payback has what that cost beyond the result itself."""
        self._of_a_step, self._credited_work = saving_of_a_step(result), since_work
        cost_s, cost_j = (result.payback.cost_s, result.payback.cost_j) if result.payback else (0, 0)
        self._add(-cost_s, -cost_j)

    def end(self) -> Saving | None:
        """Stop counting on the present result. Returns the saving so far, or None if there never was a result."""
        if self._total:
            work = self.work - self._credited_work
            self._add(work * self._of_a_step.time_s, work * self._of_a_step.energy_j)
        self._of_a_step = Saving()
        return self._total

    def _add(self, time_s: float, energy_j: float) -> None:
        total = self._total or Saving()
        self._total = Saving(time_s=total.time_s + time_s, energy_j=total.energy_j + energy_j)


def saving_of_a_step(result: Recommendation) -> Saving:
    """Return what a result saves on one step of its baseline; for a job without steps, on one run."""
    if not result.baseline:
        return Saving()
    step_s, node_w = result.baseline.time_s, result.baseline.power_w + result.static_power_w
    change = result.whole_change
    return Saving(time_s=step_s * (1 - change.time.ratio), energy_j=step_s * node_w * (1 - change.energy.ratio))

"""Measures one run of a job from start to end, changing no setting."""

from dataclasses import dataclass

from autotune.errors import JobError
from autotune.job.target import Target
from autotune.measure.reading import Reading
from autotune.measure.regions import Totals
from autotune.runners.machine import Machine

_GRACE_S = 1


@dataclass(frozen=True)
class WholeRun:
    """The time, energy, steps and regions of one run."""

    reading: Reading
    energy_source: str
    steps: int | None
    step_s: float | None
    """From the first step to the last, with all pauses but those for compilation."""
    counted: str | None
    """What was counted as a step. All three are None if no steps were found."""
    regions: dict[str, Totals]
    stopped: bool
    """Whether the deadline came before the job's end."""

    @property
    def joules(self) -> dict[str, float]:
        """The energy by domain."""
        return {domain: watts * self.reading.time_s for domain, watts in self.reading.watts.items()}


def measure_whole_run(machine: Machine, target: Target, deadline_s: float) -> WholeRun:
    """Run a job until it ends, or until the monotonic clock reaches the deadline, and measure all of it."""
    with machine.launch(target, tuning=False) as observer:
        observer.start()
        while observer.running and observer.clock.now() < deadline_s:
            observer.look()
            observer.forget()
        stopped = observer.running
        if stopped:
            observer.job.stop(_GRACE_S)
        reading = machine.translate(observer.whole_run(), observer)
        if observer.ending and observer.ending.status and not stopped:
            raise JobError(f"The job {observer.ending}. Fix it so that it runs alone. {observer.job.last_words}")
    regions = {name: totals for name, totals in observer.regions.totals.items() if totals.visits}
    if machine.source == "simulated":  # the model gives no figures for a part of the job
        regions = {}
    steps = observer.steps
    count, step_s = (steps.count, observer.paces[steps.label].step_s) if steps.label else (None, None)
    return WholeRun(reading, machine.source, count, step_s, steps.label, regions, stopped)

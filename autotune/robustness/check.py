"""Whether a recommendation holds across frameworks, or across any variants of a job."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.errors import JobError
from autotune.hardware import visible_gpus
from autotune.hardware.knobs import UNITS, Setting, Value, part_of
from autotune.measure.observer import InvalidWindowError, StaleBaselineError
from autotune.measure.window import Sizing
from autotune.progress import Update, as_details
from autotune.robustness.examination import LARGEST_LOSS, VariantCheck, VariantFindings
from autotune.robustness.variants import Variant, VariantSet, frameworks_of, nearest_proxy
from autotune.runners.live import Limits
from autotune.runners.machine import Machine, Say
from autotune.search.goal import Goal
from autotune.space.space import Space
from autotune.store.recommendation import Recommendation
from autotune.store.results import Robustness, VariantResult
from autotune.store.store import Store
from autotune.tuner.available import AvailableSpace, available_space
from autotune.tuner.hold import lock_for
from autotune.tuner.request import Request
from autotune.tuner.session import launch
from autotune.tuner.tuning import Tuning

_SHORT_WINDOWS = Sizing(shortest_s=0.6, longest_s=1.0)  # the rounds, not the windows, average the noise out
_IDLE_BELOW = 0.01
_GPU_UNUSED = "it leaves the GPU idle. Install its framework's build for the GPU."
NOTHING_TO_TRY = "no setting can be tried here"


def not_checked(reason: str) -> Robustness:
    """Build the result of a check that was not made."""
    return Robustness(result="inconclusive", reason=f"not checked, as {reason}")


def _safe_range(space: Space, examined: Sequence[VariantFindings]) -> dict[str, list[Value]]:
    """Find the values that every variant survived. Between one that worked and one that failed, nothing is known."""
    safe: dict[str, list[Value]] = {}
    for name in space.knobs:
        each = [{space.start[name], *(setting[name] for setting in one.worked if name in setting)} for one in examined]
        if UNITS[name] is None:
            safe[name] = sorted(set.intersection(*each))
        else:
            safe[name] = [max(min(values) for values in each), min(max(values) for values in each)]
    return safe


def _common_setting(space: Space, examined: Sequence[VariantFindings], safe: Mapping[str, list[Value]]) -> Setting:
    """Pick the safe setting whose worst loss over the variants is the smallest."""

    def is_safe(name: str, value: Value) -> bool:
        return value in safe[name] if isinstance(value, str) else float(safe[name][0]) <= value <= float(safe[name][1])

    worst_loss = np.max([one.costs - one.costs.min() for one in examined], axis=0)
    inside = [all(is_safe(*item) for item in setting.items()) for setting in space.settings]
    return space.settings[int(np.where(inside, worst_loss, np.inf).argmin())]


def judge(space: Space, outcomes: Mapping[str, VariantFindings | str]) -> Robustness:
    """Give the verdict on all variants. An outcome that is a sentence says why its variant was not checked."""
    examined = [outcome for outcome in outcomes.values() if isinstance(outcome, VariantFindings)]
    variants = {
        name: outcome.result
        if isinstance(outcome, VariantFindings)
        else VariantResult(status="not checked", reason=outcome)
        for name, outcome in outcomes.items()
    }
    losses = [variant.loss for variant in variants.values()]
    result = "inconclusive"
    if any(variant.unstable for variant in variants.values()):
        result = "unstable"
    elif any(loss and loss.low > 1 + LARGEST_LOSS for loss in losses):
        result = "framework-specific"
    elif all(loss and loss.high < 1 + LARGEST_LOSS for loss in losses):
        result = "robust"
    fields: dict[str, object] = {"result": result, "variants": variants}
    if examined:
        safe = _safe_range(space, examined)
        fields |= {
            "recommended": examined[0].recommended,
            "safe_range": safe,
            "setting": _common_setting(space, examined, safe),
        }
    return Robustness.model_validate(fields)


class RobustnessCheck:
    """Runs the variants of a job one after another, and judges a setting by all of them."""

    def __init__(
        self, machine: Machine, available: AvailableSpace, goal: Goal, store: Store, limits: Limits, say: Say
    ) -> None:
        self._machine, self._available, self._goal, self._store, self._say = machine, available, goal, store, say
        self._limits = replace(limits, must_survive=False, to_completion=False, sizing=_SHORT_WINDOWS)

    def run(self, variant_set: VariantSet, recommended: Setting | None, *, probe_limits: bool = False) -> Robustness:
        """Check a setting. Each variant has its own process, and an equal share of the time that is left."""
        space = self._available.space
        if self._available.refusal or not space.knobs:
            return not_checked(NOTHING_TO_TRY)
        self._available = replace(self._available, space=space.around(recommended or {}))
        # The user's own variants are taken as they are. Ours tell nothing of a GPU's setting unless they run on it.
        needs_gpu = variant_set.basis != "variants" and "gpu" in map(part_of, recommended or {})
        outcomes: dict[str, VariantFindings | str] = {}
        for position, variant in enumerate(variant_set.variants):
            share_s = (self._limits.deadline_s - time.monotonic()) / (len(variant_set.variants) - position)
            if variant_set.basis == "proxy" and self._machine.narrowed_to:
                env = {**variant.target.env, **visible_gpus.variables_for(self._machine.narrowed_to)}
                variant = replace(variant, target=replace(variant.target, env=env))
            reason = variant.missing or ("--max-time was reached" if share_s < 5 else None)
            phase = f"Checking robustness on {variant.name}"
            proxy = ", a proxy for your job" if variant_set.basis == "proxy" else ""
            self._say(
                Update(f"{phase}{proxy}.", phase=f"{phase} ({position + 1} of {len(variant_set.variants)})", best="")
            )
            outcome = reason or self._examine(variant, recommended, share_s, probe_limits, needs_gpu)
            outcomes[variant.name] = outcome
            recommended = outcome.recommended if isinstance(outcome, VariantFindings) else recommended
        usable = {name: outcome for name, outcome in outcomes.items() if outcome != _GPU_UNUSED}
        found = judge(self._available.space, usable if len(usable) > 1 else outcomes)
        return found.model_copy(update={"basis": variant_set.basis})

    def _examine(
        self, variant: Variant, recommended: Setting | None, share_s: float, probe_limits: bool, needs_gpu: bool
    ) -> VariantFindings | str:
        """Examine one variant within its share of the time, or return why that could not be done."""
        limits = replace(self._limits, deadline_s=time.monotonic() + share_s)
        request = Request.of(variant.target, goal=self._goal)
        try:
            with launch(
                self._machine, variant.target, self._available, request, limits, as_details(self._say)
            ) as session:
                tuning = Tuning.begin(session, self._store)
                if session.available.refusal:
                    return NOTHING_TO_TRY
                if needs_gpu and tuning.baseline.counters.get("gpu_busy", 1) < _IDLE_BELOW:
                    self._say(f"{variant.name} is left out: {_GPU_UNUSED}")
                    return _GPU_UNUSED
                if self._available.make_final:  # only now is it known which GPUs there are to set
                    self._available = replace(session.available, space=tuning.space.around(recommended or {}))
                elif tuning.space != self._available.space:
                    return "a clock looks locked already; narrow the knobs with --space"
                software = tuning.history.identity.origin.software
                backend = variant.target.env.get("KERAS_BACKEND")
                if backend and software.frameworks.get("keras_backend") != backend:
                    return "the script chooses its own Keras back end"
                search = tuning.search(tuning.strategy("surrogate", self._available.space))
                try:
                    examined = VariantCheck(search).run(recommended, probe_limits=probe_limits)
                finally:
                    tuning.summarise()
        except StaleBaselineError as change:
            return f"{str(change).replace('The job', 'it', 1)}; mark its steps with autotune.step()"
        except (JobError, InvalidWindowError) as error:
            self._say(str(error))
            return str(error).partition(" Its output ends")[0]
        return replace(examined, result=examined.result.model_copy(update={"software": software}))


def check_setting(
    machine: Machine,
    store: Store,
    goal: Goal,
    limits: Limits,
    say: Say,
    variant_set: VariantSet | None,
    earlier: Recommendation | None,
    *,
    space: str | None = None,
    probe_limits: bool = False,
) -> Robustness:
    """Check a stored result, or else the first variant's best. Without variants, a bundled workload stands in."""
    if earlier and earlier.gpus and set(earlier.gpus) < machine.found.gpus.keys():
        machine.narrow(earlier.gpus)
    available = available_space(machine, goal, space, say, all_gpus=bool(earlier))
    if earlier and not available.refusal:
        earlier = lock_for(machine, earlier)
    if not variant_set:
        variant_set = nearest_proxy(earlier.baseline, frameworks_of(earlier)) if earlier else nearest_proxy(None)
    check = RobustnessCheck(machine, available, goal, store, limits, say)
    return check.run(variant_set, earlier.setting if earlier else None, probe_limits=probe_limits)

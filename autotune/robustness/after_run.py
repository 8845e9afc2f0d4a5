"""The check that follows `autotune run`: whether it can tell anything, and what it adds to the recommendation."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.job.target import Target
from autotune.robustness import variants
from autotune.robustness.check import NOTHING_TO_TRY, RobustnessCheck, not_checked
from autotune.robustness.variants import VariantSet
from autotune.store.recommendation import Recommendation
from autotune.store.records import now
from autotune.store.results import Robustness
from autotune.store.store import Store
from autotune.tuner.session import Session

_SHORTEST_SHARE_S = 10.0  # with less, a variant hardly gets past its start-up
_NO_NEW_SETTING = {
    "keep": "the verdict changes no setting",
    "open question": "there is no proved setting to check",
    "advice": NOTHING_TO_TRY,
}
_VERDICT_STANDS = "This verdict holds for the job as it was measured. Tune any other variant of it on its own."


@dataclass(frozen=True)
class CheckOptions:
    """What the user asked of the check."""

    given: VariantSet | None = None
    probe_limits: bool = False
    require_robust: bool = False

    @classmethod
    def parse(
        cls, written: Sequence[str], progress: str | None, *, probe_limits: bool, require_robust: bool
    ) -> "CheckOptions":
        """Parse the options. Do it before the search, so that a wrong `--variant` costs no time."""
        return cls(variants.given(written, progress), probe_limits, require_robust)

    @property
    def is_explicit(self) -> bool:
        """Whether the user asked for the check, which is then never skipped."""
        return bool(self.given) or self.probe_limits or self.require_robust


def with_robustness(
    recommendation: Recommendation, saved: Path, session: Session, target: Target, store: Store, options: CheckOptions
) -> Recommendation:
    """Check the recommendation of a session that has ended, or note why not. Returns it as it is stored now."""
    chosen = _choose(recommendation, session, target, options)
    if isinstance(chosen, str):
        robustness = not_checked(chosen)
    else:
        session.say(f"The verdict is {recommendation.standing}, saved as {saved}")
        robustness = _check(recommendation, session, store, chosen, options)
    caution = [_VERDICT_STANDS] if robustness.result in ("framework-specific", "unstable") else []
    origin = recommendation.origin.model_copy(update={"at": now()})  # so that it is later than its variants' studies
    additions = {"robustness": robustness, "origin": origin, "notes": [*recommendation.notes, *caution]}
    recommendation = recommendation.model_copy(update=additions)
    store.update_recommendation(recommendation)
    return recommendation


def _choose(
    recommendation: Recommendation, session: Session, target: Target, options: CheckOptions
) -> VariantSet | str:
    """Return the variants to compare, or the reason that a check cannot run, or would tell nothing."""
    limits, own = session.runner.limits, variants.frameworks_of(recommendation)
    if limits.folder and limits.folder.is_declined:
        return "you declined a restart"
    if not options.is_explicit:
        if recommendation.verdict != "change":
            return _NO_NEW_SETTING[recommendation.standing]
        if not recommendation.setting:
            return "no single setting gains, and the others are this job's own"
        if not own:
            return "the job was not seen to use JAX, TensorFlow or PyTorch; --variant names versions of it to compare"
    variant_set = (
        options.given
        or variants.bundled_versions(target)
        # A script that was to run once is not started again on another back end.
        or (None if limits.to_completion else variants.keras_back_ends(target, own))
        or variants.nearest_proxy(recommendation.baseline, own)
    )
    if not options.is_explicit:
        if any(variant.missing for variant in variant_set.variants):
            return "fewer than two of JAX, TensorFlow and PyTorch are installed"
        if limits.deadline_s - time.monotonic() < _SHORTEST_SHARE_S * len(variant_set.variants):
            return "too little of --max-time is left"
    return variant_set


def _check(
    recommendation: Recommendation, session: Session, store: Store, variant_set: VariantSet, options: CheckOptions
) -> Robustness:
    """Check the setting with the static power and the knobs that its search had."""
    static_w, source = recommendation.static_power_w, recommendation.static_power_source
    goal = replace(session.request.goal, static_w=static_w, static_source=source)
    unsearched = [name for name in session.available.space.knobs if name not in recommendation.searched]
    available = replace(session.available, space=session.available.space.without(unsearched))
    check = RobustnessCheck(session.machine, available, goal, store, session.runner.limits, session.say)
    return check.run(variant_set, recommendation.setting, probe_limits=options.probe_limits)

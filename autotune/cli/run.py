"""`autotune run`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result, say
from autotune.errors import JobError
from autotune.units import one_of


def run(
    words: o.Words = None,
    objective: o.Objective = "edp",
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = "0",
    space: o.SpaceName = None,
    sampler: o.Sampler = "surrogate",
    trials: o.Trials = None,
    max_time: o.MaxTime = None,
    max_restarts: o.MaxRestarts = 30,
    hang_timeout: o.HangTimeout = "30s",
    progress: o.Progress = None,
    to_completion: Annotated[bool, Option("--to-completion", help="Let the job finish under the winner.")] = False,
    no_robustness: Annotated[bool, Option("--no-robustness", help="Skip the check across frameworks.")] = False,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    name: o.Name = None,
    storage: o.Storage = None,
    output: Annotated[Path | None, Option(help="Also save the recommendation here.")] = None,
    as_json: o.Json = False,
) -> None:
    """Find the best setting for a script, and prove it."""
    from autotune.measure.target import Target
    from autotune.search.explorer import SAMPLERS
    from autotune.search.offer import make_offer
    from autotune.search.request import Request
    from autotune.search.session import launched
    from autotune.store.recommendation import default_path

    goal, sampler = o.goal_of(objective, max_slowdown, static_power), one_of(sampler, SAMPLERS, "sampler")
    limits = o.limits_of(max_time, max_restarts, hang_timeout, must_survive=to_completion)
    with o.site_of(simulate, meter) as site:
        target = Target.parse(words or [], progress)
        offer, store = make_offer(site, goal, space, say, cautious=to_completion), o.store_of(storage)
        request = Request.of(target, name=name, goal=goal, sampler=sampler, trials=trials)
        with launched(site, target, offer, request, store, limits, say) as session:
            recommendation, observer = session.run(), session.rig.observer
            recommendation.save(saved := default_path(recommendation.study))
            if to_completion:
                say("Letting the job finish.")
                session.rig.hold(recommendation.setting if recommendation.verdict == "change" else {})
    if output:
        recommendation.save(saved := output)
    text = f"{recommendation}\nSaved as {saved}"
    if recommendation.verdict == "change" and not simulate:
        text += f"\nUse it with:\n  autotune exec {shlex.quote(str(saved))} -- {target.typed}"
    result(text, recommendation.as_json(), as_json)
    if to_completion and observer.ending and observer.ending.status:
        raise JobError(f"The job {observer.ending}. {observer.job.last_words}")

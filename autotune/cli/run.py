"""`autotune run`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result, say
from autotune.errors import JobError
from autotune.units import one_of, quantity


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
    from autotune.search.live import Limits, LiveRig
    from autotune.search.offer import make_offer
    from autotune.search.session import Request, Session
    from autotune.store.recommendation import default_path

    goal, sampler = o.goal_of(objective, max_slowdown, static_power), one_of(sampler, SAMPLERS, "sampler")
    limits = Limits(o.deadline_of(max_time), max_restarts, to_completion, quantity(hang_timeout, "s", "--hang-timeout"))
    with o.site_of(simulate, meter) as site:
        target = Target.parse(words or [], progress)
        offer = make_offer(site, goal, space, say, cautious=to_completion)
        store, log = o.store_of(storage), o.log_for(target.label)
        request = Request(target.label, target.fingerprint(), target.shown, name, goal, sampler, trials)
        if simulate:
            say(f"This is a simulated {simulate.lower()}: the job runs for real, and a model gives time and power.")
        fate = (
            f"It is stopped when the answer is in, and started again up to {max_restarts} times: mind its checkpoints."
        )
        say(f"Starting {shlex.join(target.shown)}. {'It runs once, to its end.' if to_completion else fate}")
        say(f"Its output goes to {log}")
        with site.launch(target, log) as observer:
            rig = LiveRig(observer, site, limits, say)
            recommendation = Session(site, rig, offer, request, store, say).run()
            recommendation.save(saved := default_path(recommendation.study))
            if to_completion:
                say("Letting the job finish.")
                rig.hold(recommendation.setting if recommendation.verdict == "change" else {})
            else:
                rig.stop()
    if output:
        recommendation.save(saved := output)
    text = f"{recommendation}\nSaved as {saved}"
    if recommendation.verdict == "change" and not simulate:
        text += f"\nUse it with:\n  autotune exec {shlex.quote(str(saved))} -- {target.typed}"
    result(text, recommendation.as_json(), as_json)
    if to_completion and observer.ending and observer.ending.status:
        raise JobError(f"The job {observer.ending}. {observer.job.last_words}")

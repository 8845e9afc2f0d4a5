"""`autotune run`."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import result, say
from autotune.cli.robustness import require
from autotune.errors import InputError, JobError
from autotune.units import one_of, quantity

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation


def _save(recommendation: "Recommendation", output: Path | None) -> Path:
    from autotune.store.recommendation import default_path

    for path in filter(None, (default_path(recommendation.study), output)):
        recommendation.save(path)
    return path


def run(
    words: o.Words = None,
    objective: Annotated[
        str | None, Option(help="edp, ed2p, energy or time. [default: edp; under a budget, time]")
    ] = None,
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    power_budget: Annotated[str | None, Option(metavar="WATTS", help="Share this total among the caps.")] = None,
    space: o.SpaceName = None,
    sampler: o.Sampler = "surrogate",
    trials: o.Trials = None,
    max_time: o.MaxTime = None,
    max_restarts: o.MaxRestarts = 30,
    hang_timeout: o.HangTimeout = "30s",
    progress: o.Progress = None,
    to_completion: Annotated[bool, Option("--to-completion", help="Let the job finish under the winner.")] = False,
    no_robustness: Annotated[bool, Option("--no-robustness", help="Skip the check across frameworks.")] = False,
    variant: o.Variants = None,
    probe_limits: o.ProbeLimits = False,
    require_robust: o.RequireRobust = False,
    replicas: Annotated[bool, Option("--replicas", help="Each task runs a copy of the job, in one study.")] = False,
    distributed: Annotated[bool, Option("--distributed", help="The tasks together run one training.")] = False,
    shared_cpu: o.SharedCpu = False,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    name: o.Name = None,
    storage: o.Storage = None,
    output: Annotated[Path | None, Option(help="Also save the recommendation here.")] = None,
    as_json: o.Json = False,
) -> None:
    """Find the best setting for a script, and prove it."""
    from autotune.distributed import launcher
    from autotune.distributed.tasks import meeting
    from autotune.job.target import Target
    from autotune.robustness import variants
    from autotune.robustness.check import Check
    from autotune.search.strategy import SAMPLERS
    from autotune.store.records import now
    from autotune.tuner.available import available_space
    from autotune.tuner.budget import space_under
    from autotune.tuner.request import Request
    from autotune.tuner.tuning import launched

    budget_w = None if power_budget is None else quantity(power_budget, "W", "--power-budget")
    objective = objective or ("edp" if budget_w is None else "time")
    goal, sampler = o.goal_of(objective, max_slowdown, static_power), one_of(sampler, SAMPLERS, "sampler")
    task = launcher.this_task(replicas=replicas, distributed=distributed)
    distributed &= task.count > 1
    if distributed and (simulate or power_budget):
        raise InputError("--simulate and --power-budget are for one node. Leave them out, or --distributed.")
    limits = o.limits_of(max_time, max_restarts, hang_timeout)
    limits = replace(limits, must_survive=to_completion or distributed, to_completion=to_completion)
    if replicas:
        launcher.hide_ranks()
    with ExitStack() as exits:
        tasks = exits.enter_context(meeting(task, say, meter)) if distributed else None
        machine = tasks.machine if tasks else exits.enter_context(o.machine_of(simulate, meter))
        machine.shared_cpu |= shared_cpu
        if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
            raise InputError(f"--output {output} cannot be written. Name a file in a folder that exists.")
        target, variant_set = Target.parse(words or [], progress), variants.given(variant or [], progress)
        if tasks and task.rank:
            raise Exit(bool(tasks.follow(target, limits)) and to_completion)
        all_gpus = distributed or budget_w is not None
        available = available_space(machine, goal, space, say, cautious=limits.must_survive, all_gpus=all_gpus)
        available = tasks.agree(available) if tasks else available
        available = available if budget_w is None else space_under(budget_w, machine, available)
        store = exits.enter_context(o.durable_store(storage, many_nodes=replicas and task.count > 1))
        shapes = [f"{task.count} tasks"] * distributed
        request = Request.of(
            target, name=name, goal=goal, sampler=sampler, trials=trials, shapes=shapes, power_budget_w=budget_w
        )
        with launched(
            machine, target, available, request, store, limits, say, tasks.runner if tasks else None
        ) as session:
            recommendation, observer = session.run(), session.runner.observer
            saved = _save(recommendation, output)
            if to_completion:
                say("Letting the job finish.")
                session.runner.by_region = recommendation.regions
                session.runner.hold(recommendation.setting if recommendation.verdict == "change" else {})
        if not (no_robustness or distributed or task.rank or budget_w):
            say(f"The verdict is {recommendation.verdict}, saved as {saved}")
            # A script that was to run once is not started again on another back end.
            variant_set = variant_set or (None if to_completion else variants.keras_back_ends(target))
            variant_set = variant_set or variants.nearest_pair(recommendation.baseline)
            check = Check(machine, replace(session.available, space=session.space), session.goal, store, limits, say)
            found = check.run(variant_set, recommendation.setting, probe_limits=probe_limits)
            # Dated anew, so that it stays the latest result after its variants' studies.
            origin = recommendation.origin.model_copy(update={"at": now()})
            recommendation = recommendation.model_copy(update={"robustness": found, "origin": origin})
            store.set_recommendation(recommendation)
            _save(recommendation, output)
    text = f"{recommendation}\nSaved as {saved}"
    if recommendation.verdict == "change" and not simulate:
        text += f"\nUse it with:\n  autotune exec {shlex.quote(str(saved))} -- {target.typed}"
    result(text, recommendation.as_json(), as_json)
    if to_completion and observer.ending and observer.ending.status:
        raise JobError(f"The job {observer.ending}. {observer.job.last_words}")
    if require_robust:
        require(recommendation.robustness)

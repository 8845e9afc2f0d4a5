"""The command that tunes a script: `autotune run`."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from autotune.cli import options as o
from autotune.cli.console import result, say, terminal
from autotune.cli.robustness import require
from autotune.cli.tracking import log_result
from autotune.errors import JobError
from autotune.secrets import redact, secrets_in
from autotune.units import SAMPLERS, one_of

if TYPE_CHECKING:
    from autotune.library.script import RunResult


def _has_user() -> bool:
    """Tell whether someone can be asked: we run in the foreground of a terminal."""
    if sys.platform != "linux":  # the run is about to be refused
        return False
    from autotune.job.foreground import is_in_foreground

    return os.isatty(2) and is_in_foreground()


def _ask(question: str) -> bool:
    terminal.close_view()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _text_of(done: "RunResult", storage: str | None) -> str:
    """Say what was found, and what to do with it."""
    from autotune.store.recommendation import default_path

    found = done.recommendation
    study = [found.study, *(["--storage", redact(storage)] if storage else [])]
    lines = [f"{found}\nSaved as {done.saved}" if terminal.is_verbose else found.brief, ""]
    if found.energy_source == "simulated":
        lines.append("This machine is a model. For a usable setting, tune without --simulate.")
    elif found.verdict == "change":
        which = study if done.saved == default_path(found.study) and not storage else [str(done.saved)]
        if found.caution:
            lines.append("If you pay for the whole node, do not use this yet: run again with --static-power WATTS.")
        lines += ["To use it for the real run:", f"  autotune exec {shlex.join(which)} -- {done.target.typed}"]
        if secrets_in(done.target.argv):
            lines.append("Put your secrets back where it shows ***.")
    return "\n".join([*lines, "See the charts and the other choices:", f"  autotune report {shlex.join(study)}"])


def run(
    words: o.Words = None,
    objective: o.BudgetObjective = None,
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    power_budget: o.PowerBudget = None,
    space: o.SpaceName = None,
    sampler: o.Sampler = "surrogate",
    trials: o.Trials = None,
    max_time: o.MaxTime = None,
    max_restarts: o.MaxRestarts = 30,
    hang_timeout: o.HangTimeout = "30s",
    progress: o.Progress = None,
    to_completion: Annotated[bool, Option("--to-completion", help="Let the job finish under the winner.")] = False,
    scratch: Annotated[bool, Option("--scratch", help="Run the job in a fresh copy of the working folder.")] = False,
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
    output: o.Output = None,
    track: o.Track = None,
    as_json: o.Json = False,
) -> None:
    """Find the best setting for a script, and prove it."""
    from autotune.library.script import FollowerResult, RunOptions, tune_script
    from autotune.library.trackers import tracker_named

    options = RunOptions(
        words or [],
        o.goal_of(o.objective_of(objective, power_budget), max_slowdown, static_power, price, gpu_hour_price),
        o.limits_of(max_time, max_restarts, hang_timeout),
        progress=progress,
        power_budget_w=o.budget_of(power_budget),
        space=space,
        sampler=one_of(sampler, SAMPLERS, "sampler"),
        trials=trials,
        to_completion=to_completion,
        scratch=scratch,
        check_robustness=not no_robustness,
        variants=variant or [],
        probe_limits=probe_limits,
        require_robust=require_robust,
        replicas=replicas,
        distributed=distributed,
        shared_cpu=shared_cpu,
        simulate=simulate,
        meter=one_of(meter, o.METERS, "meter"),
        name=name,
        storage=storage,
        output=output,
    )
    tracker = tracker_named(track) if track else None
    done = tune_script(options, say, _ask if _has_user() else None)
    if isinstance(done, FollowerResult):
        raise Exit(1 if done.job_failed else 0)
    result(_text_of(done, storage), done.recommendation.as_json(), as_json, has_headline=True)
    if tracker:
        log_result(tracker, done.recommendation.as_json())
    if done.job_failure:
        raise JobError(done.job_failure)
    if require_robust:
        require(done.recommendation.robustness)

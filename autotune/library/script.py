"""Tunes a script from start to end, as `autotune run` does: machine, store, search, confirmation, robustness."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from autotune import paths
from autotune.distributed import launcher
from autotune.distributed.runner import outlasting_errors
from autotune.distributed.tasks import Tasks, meeting
from autotune.errors import InputError
from autotune.hardware.sudo import drop_root
from autotune.job.folder import WorkingFolder
from autotune.job.target import Target
from autotune.progress import Update
from autotune.robustness.after_run import CheckOptions, with_robustness
from autotune.runners.live import Limits, LiveRunner
from autotune.runners.machine import Machine, Say
from autotune.runners.simulated import open_machine
from autotune.search.goal import Goal
from autotune.store.location import file_of, resolve
from autotune.store.recommendation import Recommendation
from autotune.tuner.available import AvailableSpace, available_space
from autotune.tuner.power_budget import space_under
from autotune.tuner.request import Request
from autotune.tuner.session import launch
from autotune.tuner.storage import open_store
from autotune.tuner.tuning import tune_session


@dataclass(frozen=True)
class RunOptions:
    """The options of `autotune run`, parsed."""

    words: Sequence[str]
    """The script or the command, with its arguments."""
    goal: Goal
    limits: Limits
    progress: str | None = None
    power_budget_w: float | None = None
    space: str | None = None
    sampler: str = "surrogate"
    trials: int | None = None
    to_completion: bool = False
    scratch: bool = False
    check_robustness: bool = True
    variants: Sequence[str] = ()
    probe_limits: bool = False
    require_robust: bool = False
    replicas: bool = False
    distributed: bool = False
    shared_cpu: bool = False
    simulate: str | None = None
    meter: str = "powercap"
    name: str | None = None
    storage: str | None = None
    output: Path | None = None


@dataclass(frozen=True)
class RunResult:
    """The result of a run, and where it is saved."""

    recommendation: Recommendation
    saved: Path
    target: Target
    job_failure: str | None
    """How a job that was let finish failed, if it did."""


@dataclass(frozen=True)
class FollowerResult:
    """The result for a task of a distributed job other than the first, which only follows orders."""

    job_failed: bool


def tune_script(options: RunOptions, say: Say, ask: Callable[[str], bool] | None = None) -> RunResult | FollowerResult:
    """Tune the script that the options name. Under sudo, root is given up as soon as the guard runs.

    `ask` puts a question to the user, where there is one.
    """
    task = launcher.this_task(replicas=options.replicas, distributed=options.distributed)
    is_distributed = options.distributed and task.count > 1
    if is_distributed and options.power_budget_w is not None:
        raise InputError("--power-budget is for one node. Leave it out, or --distributed.")
    must_survive = options.to_completion or is_distributed
    if options.scratch and must_survive:
        raise InputError("--scratch is for a job that may be launched again. Leave it out: this one runs once.")
    if options.replicas:
        launcher.hide_ranks()
    with ExitStack() as exits:
        tasks = (
            exits.enter_context(meeting(task, say, options.meter, options.limits.deadline_s, options.simulate))
            if is_distributed
            else None
        )
        machine = (
            tasks.machine
            if tasks
            else exits.enter_context(
                open_machine(say, options.simulate, options.meter, deadline_s=options.limits.deadline_s)
            )
        )
        drop_root()
        machine.shared_cpu |= options.shared_cpu
        if options.output:
            paths.require_writable(options.output)
        target = replace(Target.parse(list(options.words), options.progress), is_real_run=options.to_completion)
        own_files = filter(None, (options.output, file_of(resolve(options.storage))))
        folder = WorkingFolder(say, ask, scratch=options.scratch, own_files=list(own_files))
        exits.callback(folder.close)
        limits = replace(options.limits, must_survive=must_survive, to_completion=options.to_completion, folder=folder)
        options = replace(options, limits=limits)
        if tasks and task.rank:
            return FollowerResult(job_failed=bool(tasks.follow(target, limits)) and options.to_completion)
        return _lead(options, machine, target, task, tasks, say)


def _lead(
    options: RunOptions, machine: Machine, target: Target, task: launcher.Task, tasks: Tasks | None, say: Say
) -> RunResult:
    """Search and confirm; then let the job finish, and check the result's robustness, as the options say."""
    check = CheckOptions.parse(
        options.variants, options.progress, probe_limits=options.probe_limits, require_robust=options.require_robust
    )
    available = _available_space(options, machine, tasks, say)
    request = Request.of(
        target,
        name=options.name,
        goal=options.goal,
        sampler=options.sampler,
        trials=options.trials,
        shapes=[f"{task.count} tasks"] if tasks else [],
        power_budget_w=options.power_budget_w,
    )
    many_nodes = options.replicas and task.count > 1
    with open_store(options.storage, say, many_nodes=many_nodes, deadline_s=options.limits.deadline_s) as store:
        make_runner = tasks.runner if tasks else LiveRunner
        with (
            launch(machine, target, available, request, options.limits, say, make_runner) as session,
            outlasting_errors(session.runner),
        ):
            recommendation = tune_session(session, store)
            saved = _save(recommendation, options.output)
            job_failure = _let_finish(session.runner, recommendation, say) if options.to_completion else None
        if options.check_robustness and not (tasks or task.rank or options.power_budget_w):
            recommendation = with_robustness(recommendation, saved, session, target, store, check)
            _save(recommendation, options.output)
    if options.output and paths.is_stream(options.output):
        recommendation.save(options.output)
    return RunResult(recommendation, saved, target, job_failure)


def _available_space(options: RunOptions, machine: Machine, tasks: Tasks | None, say: Say) -> AvailableSpace:
    budget_w, cautious = options.power_budget_w, options.limits.must_survive
    all_gpus = bool(tasks) or budget_w is not None
    available = available_space(machine, options.goal, options.space, say, cautious=cautious, all_gpus=all_gpus)
    if tasks:
        return tasks.agree(available)
    return available if budget_w is None else space_under(budget_w, machine, available)


def _let_finish(runner: LiveRunner, recommendation: Recommendation, say: Say) -> str | None:
    """Hold the result to the job's end. Returns how the job failed, if it did."""
    say(Update("Letting the job finish.", phase="Letting the job finish"))
    with runner.by_regions(recommendation.regions):
        runner.hold(recommendation.whole_setting if recommendation.verdict == "change" else {})
    ending = runner.observer.ending
    return f"The job {ending}. {runner.observer.job.last_words}" if ending and ending.status else None


def _save(recommendation: Recommendation, output: Path | None) -> Path:
    """Save in the usual place, and as `output` too. Returns the path to show."""
    usual = recommendation.save_as_latest()
    if not output or paths.is_stream(output):  # a stream gets the result once, at the end
        return usual
    recommendation.save(output)
    return output

"""The command that goes in front of the real run: `autotune exec`."""

import math
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from autotune.cli import options as o
from autotune.cli import stand_in
from autotune.cli.console import complain, say, terminal
from autotune.cli.results import is_file, recommendation_of
from autotune.cli.tracking import log_result
from autotune.errors import InputError
from autotune.units import SAMPLERS, one_of

if TYPE_CHECKING:
    from autotune.library.real_run import RealRunResult
    from autotune.library.trackers import Tracker
    from autotune.runners.machine import Machine
    from autotune.store.recommendation import Recommendation

_WITHOUT_TUNE = ("words", "tune", "best_effort", "shared_cpu", "storage", "as_json")


def exec_(
    context: Context,
    words: Annotated[list[str] | None, Argument(metavar="[RECOMMENDATION] -- COMMAND", show_default=False)] = None,
    tune: Annotated[bool, Option("--tune", help="Tune the command while it runs, with the options below.")] = False,
    best_effort: Annotated[bool, Option("--best-effort", help="Run it even if the setting cannot be held.")] = False,
    shared_cpu: o.SharedCpu = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
    objective: o.BudgetObjective = None,
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    power_budget: o.PowerBudget = None,
    space: o.SpaceName = None,
    sampler: o.Sampler = "surrogate",
    trials: o.Trials = None,
    max_time: Annotated[str | None, Option(metavar="DURATION", help="Make no trial later than this.")] = None,
    progress: o.Progress = None,
    replicas: Annotated[bool, Option("--replicas", help="Each task runs a job of its own.")] = False,
    distributed: Annotated[bool, Option("--distributed", hidden=True)] = False,
    no_robustness: Annotated[bool, Option("--no-robustness", hidden=True)] = False,
    simulate: o.Simulate = None,
    meter: o.Meter = "powercap",
    name: o.Name = None,
    output: o.Output = None,
    track: o.Track = None,
) -> None:
    """Run a command under a recommended setting, or tune it on the way."""
    stand_in.prepare(context)
    command = stand_in.command_after_dashes()
    which = (words or [])[: -len(command)]
    if not command or len(which) > 1:
        raise InputError("Put the command after `--`, as in `autotune exec --tune -- python train.py`.")
    if not tune:
        _refuse_options_of_tune(context)
        with stand_in.failing_as_a_shell() if best_effort else nullcontext():
            status = _hold(command, next(iter(which), None), storage, shared_cpu, best_effort, as_json)
        raise Exit(status)
    if which:
        raise InputError(f"--tune finds the setting itself. Leave out {which[0]}, or --tune.")

    from autotune.job.target import progress_pattern
    from autotune.library.trackers import tracker_named

    progress_pattern(progress)
    deadline_s = o.deadline_of(max_time)
    options = {
        "goal": o.goal_fields_of(
            o.objective_of(objective, power_budget), max_slowdown, static_power, price, gpu_hour_price
        ),
        "progress": progress,
        "power_budget_w": o.budget_of(power_budget),
        "space": space,
        "sampler": one_of(sampler, SAMPLERS, "sampler"),
        "trials": trials,
        "deadline_s": deadline_s if math.isfinite(deadline_s) else None,
        "replicas": replicas,
        "shared_cpu": shared_cpu,
        "simulate": simulate,
        "meter": one_of(meter, o.METERS, "meter"),
        "name": name,
        "storage": storage,
        "output": output and str(output),
        "is_verbose": terminal.is_verbose,
        "is_quiet": terminal.is_quiet,
    }
    tracker = tracker_named(track) if track else None
    with stand_in.failing_as_a_shell():
        status = _tune(command, options, tracker, as_json)
    raise Exit(status)


def _refuse_options_of_tune(context: Context) -> None:
    for parameter in context.command.params:
        if (
            parameter.name not in _WITHOUT_TUNE
            and context.params.get(parameter.name or "", parameter.default) != parameter.default
        ):
            raise InputError(f"{parameter.opts[0]} is an option of --tune. Add that, or leave it out.")


def _chosen(which: str | None, command: list[str], machine: "Machine", storage: str | None) -> "Recommendation":
    """Load the recommendation that was named; else the one that fits this command and this machine best."""
    from autotune.job.target import Target
    from autotune.tuner.lookup import only_result_named, result_for

    if which:
        studies = [] if is_file(which) else o.store_of(storage).studies()
        return only_result_named(which, machine, studies) or recommendation_of(which, storage)
    if not (found := result_for(Target(tuple(command)), machine, o.store_of(storage).studies())):
        return recommendation_of(None, storage)
    recommendation, is_own = found
    if not is_own:
        complain(f"This command has no result of its own here, so that of {recommendation.study} is used.")
        return recommendation.without_devices()  # its GPUs' loads differ
    return recommendation


def _tell_of_loss(error: object) -> None:
    complain(f"{error} The command goes on.")


def _hold(
    command: list[str], which: str | None, storage: str | None, shared_cpu: bool, best_effort: bool, as_json: bool
) -> int:
    """Run the command under a recommendation, and return its status."""
    from autotune.distributed.launcher import place_of
    from autotune.hardware.guard.pipe import hurry, is_hurried
    from autotune.hardware.knobs import describe
    from autotune.job.foreground import Foreground, StartError, as_a_shell_reports
    from autotune.tuner.hold import holding

    held: Recommendation | None = None
    status = None
    try:
        with ExitStack() as exits:
            machine = exits.enter_context(o.machine_of())
            machine.shared_cpu |= shared_cpu
            recommendation = _chosen(which, command, machine, storage)
            held = exits.enter_context(holding(machine, recommendation, _tell_of_loss, place_of(command)))
            say(f"Holding {describe(held.whole_setting)}, found for {recommendation.workload}.")
            if recommendation.standing == "open question":
                say(f"{recommendation.headline} Run `autotune run` again to settle it.")
            job = Foreground(command, stdout=2 if as_json else None)
            status = job.wait()
            job.on_request_to_end(hurry)
    except Exception as error:
        if not (best_effort or is_hurried()) or isinstance(error, StartError):
            raise
        complain(f"{error} The command runs at the present setting." if status is None else error)
    if status is None:
        held, status = None, Foreground(command, stdout=2 if as_json else None).wait()
    if as_json:
        in_force = {"setting": held.setting if held else {}, "devices": held.devices if held else {}}
        stand_in.print_document({"schema": 1, **in_force, "status": as_a_shell_reports(status)})
    return as_a_shell_reports(status)


def _tune(command: list[str], options: dict[str, Any], tracker: "Tracker | None", as_json: bool) -> int:
    """Run the command and tune it on the way. It ends as the command did."""
    from autotune.distributed.launcher import this_task
    from autotune.job.foreground import as_a_shell_reports, die_like
    from autotune.library.real_run import run_and_tune

    stand_in.require_program(command[0])
    done = run_and_tune(command, options, stand_in.own_line, stdout=2 if as_json else 1)
    is_first = not this_task(replicas=False, distributed=True).rank
    if is_first or (done.summary or {}).get("energy_j") is not None:
        say(f"autotune: {_summary(done)}")  # of many tasks, only those with something of their own to tell
    if as_json:
        unknown = dict.fromkeys(("energy_j", "energy_source", "counted", "steps", "step_s", "saving"))
        figures = {key: (done.summary or {}).get(key) for key in unknown}
        in_force = {key: (done.summary or {}).get(key, {}) for key in ("setting", "devices")}
        document = {"schema": 1, **in_force, "status": as_a_shell_reports(done.status), "time_s": done.time_s}
        stand_in.print_document(document | figures | {"recommendation": done.recommendation})
    if tracker and is_first:
        log_result(tracker, done.recommendation, _figures_of(done))
    die_like(done.status)
    return as_a_shell_reports(done.status)


def _figures_of(done: "RealRunResult") -> dict[str, float]:
    from autotune.library.trackers import named

    run = done.summary or {}
    joules, saved_j = run.get("energy_j"), (run.get("saving") or {}).get("energy_j")
    values = {
        "time_s": done.time_s,
        "energy_j": joules,
        "power_w": joules and joules / done.time_s,
        "estimated_saving_j": saved_j,
    }
    return named({f"run/{name}": value for name, value in values.items()}, run.get("energy_source", "measured"))


def _summary(done: "RealRunResult") -> str:
    """Say what the run took and saved, as far as that is known."""
    run = done.summary or {}
    text = f"The run took {done.time_s:.1f} s"
    if run.get("energy_j") is not None:
        text += f" and {run['energy_j']:,.1f} J ({run['energy_source']})"
    if run.get("step_s"):
        text += f": {run['steps']} steps of {run['step_s']:.4g} s, counting {run['counted']}"
    if saving := run.get("saving"):
        joules = f"{abs(saving['energy_j']):,.0f} J {'less' if saving['energy_j'] >= 0 else 'more'}"
        seconds = f"{abs(saving['time_s']):.1f} s {'less' if saving['time_s'] > 0 else 'more'}"
        how = "simulated" if run["energy_source"] == "simulated" else "estimated"
        text += f". Against no tuning, search included: {joules}, {seconds} ({how})"
    return f"{text}."

"""The `studies` commands: `list`, `show`, `delete`, `copy`, `savings` and `fleet`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from autotune.cli import options as o
from autotune.cli.console import result, say, table
from autotune.cli.help import Command, Group
from autotune.errors import InputError
from autotune.units import counted

if TYPE_CHECKING:
    from autotune.analysis.fixed_setting import FixedSetting
    from autotune.analysis.studies import Savings
    from autotune.store.records import Trial
    from autotune.store.store import Store
    from autotune.store.study import Study

app = Typer(cls=Group, rich_markup_mode=None, help="List, show, delete and copy studies, and see what they save.")
Names = Annotated[list[str] | None, Argument(metavar="[STUDY]...")]
Filter = Annotated[str, Option(metavar="TEXT", help="Only where it contains this text.")]


def _summary_row(study: "Study") -> tuple[str, ...]:
    from autotune.analysis.studies import summary_of

    summary, found = summary_of(study), study.recommendation
    hardware = summary["hardware"].get("gpu") or ", ".join(summary["hardware"].values())
    edp = f"{found.whole_change.edp.ratio - 1:+.1%}" if found and found.whole_setting else "-"
    date, verdict = summary["at"][:10], found.standing if found else "serving" if study.served else "-"
    return summary["study"], date, summary["user"], hardware, summary["energy_source"], verdict, edp


def _trial_row(trial: "Trial") -> tuple[str, ...]:
    from autotune.hardware.knobs import describe
    from autotune.hardware.positions import joined

    measured = trial.measured
    figures = (f"{measured.time_s:.4g}", f"{measured.power_w:.4g}") if measured else ("failed", "-")
    in_regions = "".join(f"; in {region}: {describe(setting)}" for region, setting in trial.regions.items())
    return trial.phase, trial.origin.host, *figures, describe(joined(trial.setting, trial.devices)) + in_regions


def _savings_row(saved: "Savings") -> tuple[object, ...]:
    changes = (f"{ratio - 1:+.1%}" for ratio in (saved.edp, saved.time, saved.energy))
    real_runs = saved.runs, f"{saved.kwh_saved:.3g}", f"{saved.hours_added:.3g}"
    return saved.user, saved.workloads, *changes, f"{saved.kwh_saved_a_day:.2f}", *real_runs


def _fleet_text(kind: "FixedSetting", objective: str) -> str:
    from autotune.hardware.knobs import describe

    rows = [
        (
            job.workload,
            f"{job.fixed - 1:+.1%}",
            f"{job.fixed_time - 1:+.1%}",
            "yes" if job.fixed_was_tried else "no",
            f"{job.tuned / job.fixed - 1:+.1%}",
            describe(job.setting),
        )
        for job in kind.jobs
    ]
    tried, start = sum(job.fixed_was_tried for job in kind.jobs), describe(kind.start) if kind.start else "no limit"
    lines = [
        f"{', '.join(kind.hardware.values())}, from {start}",
        f"Tried: {', '.join(kind.knobs)}. Metered: {', '.join(kind.meters)}.",
    ]
    if not kind.setting:
        lines.append("No setting that was tried serves all jobs better than the start.")
    else:
        lines.append(f"Best for all jobs: {describe(kind.setting)}, with {objective} {kind.fixed - 1:+.1%}.")
        if tried < len(rows):
            lines.append(f"Only {tried} of {len(rows)} jobs were measured there. For the others it is a guess.")
        if kind.fixed_on_new_jobs is None:
            lines.append("There is only one family of jobs, so nothing shows how it serves others.")
        else:
            lines.append(f"On jobs that had no say in the choice, expect {kind.fixed_on_new_jobs - 1:+.1%}.")
        if kind.new_jobs_harmed:
            lines.append(f"Without a say, {kind.new_jobs_harmed} of {len(rows)} jobs might break the limit or fail.")
    lines += [
        f"Tuning each job changes {objective} by a further {kind.tuned / kind.fixed - 1:+.1%}.",
        table([("workload", "fixed", "its time", "tried", "tuning adds", "with"), *rows]),
    ]
    return "\n".join(lines)


def _all(store: "Store") -> "list[Study]":
    studies = store.studies()
    if store.too_new:
        left_out = counted(len(store.too_new), "study", "studies")
        say(f"Left out: {left_out} of a newer format. Upgrade autotune to see all.")
    return studies


@app.command("list", cls=Command)
@app.callback(invoke_without_command=True)
def list_(
    context: Context,
    workload: Filter = "",
    hardware: Filter = "",
    user: Filter = "",
    source: Filter = "",
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """List the studies."""
    if context.invoked_subcommand:
        if storage or as_json:
            raise InputError(f"Put the options after `{context.invoked_subcommand}`.")
        return
    from autotune.analysis.studies import matching, summary_of

    wanted = {"workload": workload, "hardware": hardware, "user": user, "energy_source": source}
    found = matching(_all(o.store_of(storage)), wanted)
    rows = [_summary_row(study) for study in found]
    text = table([("study", "date", "user", "hardware", "joules", "verdict", "EDP"), *rows]) if rows else "No studies."
    result(text, {"schema": 1, "studies": [summary_of(study) for study in found]}, as_json)


@app.command(cls=Command)
def show(study: o.StudyName = None, storage: o.Storage = None, as_json: o.Json = False) -> None:
    """Show one study, with its trials."""
    from autotune.analysis.studies import summary_of

    store = o.store_of(storage)
    found = store.named_or_latest(study)
    trials = store.trials(found.name)
    about = (
        f"{found.identity.workload} on {', '.join(found.identity.hardware.values())} ({found.identity.energy_source})"
    )
    listing = table([("phase", "host", "s a step", "W", "setting"), *map(_trial_row, trials)])
    latest = found.recommendation or found.served or "No result yet."
    text = f"{about}\n{listing}\n{latest}" if trials else f"{about}\n{latest}"
    details = {"trials": [trial.as_json() for trial in trials], "serving": found.served and found.served.summary()}
    result(text, {"schema": 1, **summary_of(found), **details}, as_json)


@app.command(cls=Command)
def delete(
    studies: Annotated[list[str], Argument(metavar="STUDY...")], storage: o.Storage = None, as_json: o.Json = False
) -> None:
    """Delete studies, with their trials and results."""
    store = o.store_of(storage)
    chosen = {study.name: study for study in map(store.find, studies)}.values()
    for study in chosen:
        store.delete(study.name)
    result(
        f"Deleted {', '.join(study.name for study in chosen)}.",
        {"schema": 1, "deleted": [study.name for study in chosen]},
        as_json,
    )


@app.command(cls=Command)
def copy(
    to: Annotated[str, Option(metavar="URL", help="The store to copy to.")],
    studies: Names = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Copy studies, by default all, to another store. What it has already is not added again."""
    from autotune.store.store import copy_study

    source, target = o.store_of(storage), o.store_of(to)
    chosen = [source.find(name) for name in studies or []] or _all(source)
    added = sum(copy_study(study, source, target) for study in chosen)
    document = {"schema": 1, "studies": [study.name for study in chosen], "trials": added}
    text = f"Copied {counted(len(chosen), 'study', 'studies')} to {target.shown}: {counted(added, 'new trial')}."
    result(text, document, as_json)


@app.command(cls=Command)
def savings(storage: o.Storage = None, as_json: o.Json = False) -> None:
    """Show what each user's results and real runs save. Only gains that were measured and confirmed count."""
    from autotune.analysis.studies import savings_by_user

    found = savings_by_user(_all(o.store_of(storage)))
    rows, users = [_savings_row(saved) for saved in found], [asdict(saved) for saved in found]
    header = "user", "workloads", "EDP", "time", "energy", "kWh a day", "runs", "kWh saved", "hours added"
    text = table([header, *rows])
    note = (
        "Measured. kWh a day is what is saved on one day's work of each workload, where its setting is used.\n"
        "The last two columns are estimated, for the runs of `exec --tune`, their searches included."
    )
    result(f"{text}\n{note}" if rows else "No measured, confirmed gain yet.", {"schema": 1, "users": users}, as_json)


@app.command(cls=Command)
def fleet(
    hardware: Filter = "",
    objective: o.Objective = "edp",
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Show the one setting that serves each kind of machine best, and what tuning each job gains over it."""
    from autotune.analysis.fixed_setting import fixed_settings
    from autotune.analysis.studies import matching

    goal = o.goal_of(objective, max_slowdown, static_power, price, gpu_hour_price)
    kinds = fixed_settings(matching(_all(o.store_of(storage)), {"hardware": hardware}), goal)
    note = "Predicted from each job's measured trials, and not confirmed. Means are geometric."
    text = "\n\n".join([*(_fleet_text(kind, goal.name) for kind in kinds), note])
    document = {"schema": 1, "objective": goal.name, "predicted": True, "machines": [asdict(kind) for kind in kinds]}
    result(text if kinds else "No measured study with trials yet. Make some with `autotune run`.", document, as_json)

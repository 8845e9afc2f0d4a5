"""`autotune studies`: list, show, delete, copy, and the team's savings."""

from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option, Typer

from autotune.cli import options as o
from autotune.cli.console import result, say, table
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation
    from autotune.store.store import Store
    from autotune.store.study import Study

app = Typer(rich_markup_mode=None, help="List, show, delete and copy studies, and see what they save.")
Names = Annotated[list[str] | None, Argument(metavar="[STUDY]...")]
Filter = Annotated[str, Option(metavar="TEXT", help="Only where it contains this text.")]


def _summary(study: "Study") -> dict[str, Any]:
    about, found = study.identity, study.recommendation
    origin = (found or about).origin
    return {
        "study": study.name,
        "workload": about.workload,
        "hardware": about.hardware,
        "energy_source": about.energy_source,
        "objective": about.objective,
        **origin.as_json(),
        "verdict": found and found.verdict,
        "setting": found and found.setting,
        "change": found and found.change.as_json(),
    }


def _all(store: "Store") -> "list[Study]":
    studies = store.studies()
    if store.too_new:
        say(f"{len(store.too_new)} studies have a newer format and are left out. Upgrade autotune to see them.")
    return studies


@app.command("list")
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
    wanted = {"workload": workload, "hardware": hardware, "user": user, "energy_source": source}
    summaries = (_summary(study) for study in _all(o.store_of(storage)))
    found = [each for each in summaries if all(text.lower() in str(each[key]).lower() for key, text in wanted.items())]
    rows = [
        (
            *(
                each["study"],
                each["at"][:10],
                each["user"],
                each["hardware"].get("gpu") or ", ".join(each["hardware"].values()),
            ),
            *(each["energy_source"], each["verdict"] or "-"),
            f"{each['change']['edp']['ratio'] - 1:+.1%}" if each["setting"] else "-",
        )
        for each in found
    ]
    text = table([("study", "date", "user", "hardware", "joules", "verdict", "EDP"), *rows]) if rows else "No studies."
    result(text, {"schema": 1, "studies": found}, as_json)


@app.command()
def show(study: o.StudyName = None, storage: o.Storage = None, as_json: o.Json = False) -> None:
    """Show one study, with its trials."""
    from autotune.hardware.knobs import describe

    store = o.store_of(storage)
    trials = store.trials((found := store.study(study) if study else store.latest()).name)
    rows = [
        (
            t.phase,
            t.origin.host,
            *((f"{m.time_s:.4g}", f"{m.power_w:.4g}") if (m := t.measured) else ("failed", "-")),
            describe(t.setting),
        )
        for t in trials
    ]
    about = (
        f"{found.identity.workload} on {', '.join(found.identity.hardware.values())} ({found.identity.energy_source})"
    )
    listing = table([("phase", "host", "s a step", "W", "setting"), *rows])
    text = f"{about}\n{listing}\n{found.recommendation or 'No result yet.'}"
    result(text, {"schema": 1, **_summary(found), "trials": [trial.as_json() for trial in trials]}, as_json)


@app.command()
def delete(
    studies: Annotated[list[str], Argument(metavar="STUDY...")], storage: o.Storage = None, as_json: o.Json = False
) -> None:
    """Delete studies, with their trials and results."""
    store = o.store_of(storage)
    for study in (chosen := [store.study(name) for name in dict.fromkeys(studies)]):
        store.delete(study.name)
    result(f"Deleted {len(chosen)} studies.", {"schema": 1, "deleted": [study.name for study in chosen]}, as_json)


@app.command()
def copy(
    to: Annotated[str, Option(metavar="URL", help="The store to copy to.")],
    studies: Names = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Copy studies, by default all, to another store. What it has already is not added again."""
    from autotune.store.store import copy_study

    source, target = o.store_of(storage), o.store_of(to)
    chosen = [source.study(name) for name in studies or []] or _all(source)
    added = sum(copy_study(study, source, target) for study in chosen)
    document = {"schema": 1, "studies": [study.name for study in chosen], "trials": added}
    result(f"Copied {len(chosen)} studies to {target.shown}: {added} new trials.", document, as_json)


@app.command()
def savings(storage: o.Storage = None, as_json: o.Json = False) -> None:
    """What each user's results save. Only gains that were measured and confirmed count."""
    by_user: dict[str, list[Recommendation]] = {}
    for found in filter(None, (study.recommendation for study in _all(o.store_of(storage)))):
        if found.confirmed and found.energy_source == "measured":
            by_user.setdefault(found.origin.user, []).append(found)
    users: list[dict[str, Any]] = [
        {
            "user": user,
            "workloads": len(own),
            **{
                name: geometric_mean(getattr(each.change, name).ratio for each in own)
                for name in ("edp", "time", "energy")
            },
            "kwh_saved_a_day": sum(24e-3 * r.baseline.power_w * (1 - r.change.energy.ratio) for r in own if r.baseline),
        }
        for user, own in sorted(by_user.items())
    ]
    rows = [
        (
            u["user"],
            u["workloads"],
            *(f"{u[name] - 1:+.1%}" for name in ("edp", "time", "energy")),
            f"{u['kwh_saved_a_day']:.2f}",
        )
        for u in users
    ]
    text = table([("user", "workloads", "EDP", "time", "energy", "kWh"), *rows])
    note = "Measured. kWh is what is saved on one day's work of each workload, where its setting is used."
    result(f"{text}\n{note}" if rows else "No measured, confirmed gain yet.", {"schema": 1, "users": users}, as_json)

"""The commands that test a setting's reach: `robustness`, `techniques` and `failures`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from autotune import paths
from autotune.cli import options as o
from autotune.cli.console import result, say, table
from autotune.errors import JobError, MachineError
from autotune.units import counted

if TYPE_CHECKING:
    from autotune.store.results import Robustness, TechniqueResult


def require(robustness: "Robustness | None") -> None:
    """Fail, for `--require-robust`, unless the result is robust."""
    if not robustness or robustness.result != "robust":
        raise JobError(
            f"The result is {robustness.result if robustness else 'not checked'}, and --require-robust was given."
        )


def robustness(
    words: o.Words = None,
    variant: o.Variants = None,
    recommendation: Annotated[
        str | None, Option(help="A file or a study. [default: the first variant's best; for a proxy, the latest]")
    ] = None,
    probe_limits: o.ProbeLimits = False,
    require_robust: o.RequireRobust = False,
    objective: o.Objective = "edp",
    max_slowdown: o.MaxSlowdown = None,
    static_power: o.StaticPower = None,
    price: o.Price = None,
    gpu_hour_price: o.GpuHourPrice = None,
    space: o.SpaceName = None,
    max_time: o.MaxTime = None,
    max_restarts: o.MaxRestarts = 30,
    hang_timeout: o.HangTimeout = "30s",
    progress: o.Progress = None,
    simulate: o.Simulate = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Check whether a setting holds across frameworks, or other variants of a job."""
    from autotune.cli.results import recommendation_of
    from autotune.hardware.knobs import describe
    from autotune.job.target import Target
    from autotune.robustness import variants
    from autotune.robustness.check import check_setting
    from autotune.tuner.storage import open_store

    goal = o.goal_of(objective, max_slowdown, static_power, price, gpu_hour_price)
    limits = o.limits_of(max_time, max_restarts, hang_timeout)
    with (
        o.machine_of(simulate, deadline_s=limits.deadline_s) as machine,
        open_store(storage, say, deadline_s=limits.deadline_s) as store,
    ):
        variant_set = variants.given(variant or [], progress)
        variant_set = variant_set or (variants.keras_back_ends(Target.parse(words, progress)) if words else None)
        earlier = recommendation_of(recommendation, storage) if recommendation or not variant_set else None
        found = check_setting(
            machine, store, goal, limits, say, variant_set, earlier, space=space, probe_limits=probe_limits
        )
    document = {"schema": 1, "energy_source": machine.source, **found.as_json()}
    best = f"\n  best for all: {describe(found.setting)}" if found.safe_range else ""
    result(f"{found}{best}\n  joules: {machine.source}", document, as_json)
    if require_robust:
        require(found)


def _cell(found: "TechniqueResult | None") -> str:
    if not found:
        return "no knob"
    change = found.change
    if found.verdict == "change":
        return f"{change.edp.ratio - 1:+.1%} / {change.time.ratio - 1:+.1%}"
    return "refused" if found.verdict == "advice" else "open" if found.conclusive is False else "no gain"


def techniques(
    scripts: Annotated[
        list[str] | None, Argument(metavar="[SCRIPT.py | WORKLOAD]...", help="[default: the suite]")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Search again, instead of going on from stored results.")] = False,
    objective: o.Objective = "edp",
    simulate: o.Simulate = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Compare frequency scaling, capping, governors and all together, for each workload."""
    from autotune.experiments.techniques import TECHNIQUES, Comparison
    from autotune.job.target import Target
    from autotune.robustness.variants import FRAMEWORKS, Variant, bundled_variant
    from autotune.runners.live import Limits
    from autotune.tuner.available import available_space
    from autotune.tuner.storage import open_store

    goal, bundled = o.goal_of(objective, None), paths.bundled("workloads", ".py")
    rows: list[tuple[str, ...]] = [("workload", "framework", *TECHNIQUES)]
    documents: list[dict[str, Any]] = []
    with o.machine_of(simulate) as machine, open_store(storage, say) as store:
        jobs = [
            bundled_variant(name) if name in bundled else Variant(name, Target.parse([name]))
            for name in scripts or bundled
        ]
        available = available_space(machine, goal, None, say)
        if available.refusal:
            raise MachineError(f"The comparison must change settings. {available.refusal}")
        comparison = Comparison(machine, available, goal, store, Limits(), say)
        for job in jobs:
            workload, _, suffix = job.name.rpartition("_")
            workload, framework = (workload, FRAMEWORKS[suffix]) if job.name in bundled else (job.name, "")
            outcome = job.missing or comparison.of_job(job.target, fresh=fresh)
            reason, found = (outcome, {}) if isinstance(outcome, str) else (None, outcome)
            if reason:
                say(f"{job.name} is not checked: {reason}")
            rows.append((workload, framework, *("not checked" if reason else _cell(found.get(t)) for t in TECHNIQUES)))
            cells = {technique: each.as_json() for technique, each in found.items()}
            documents.append({"workload": workload, "framework": framework, "techniques": cells, "not_checked": reason})
    text = f"EDP / time against the start, where a gain was proved ({machine.source})\n{table(rows)}"
    result(text, {"schema": 1, "energy_source": machine.source, "results": documents}, as_json)


def failures(
    study: Annotated[str | None, Argument(help="[default: every study]")] = None,
    clear: Annotated[bool, Option("--clear", help="Forget them, so that searches try there again.")] = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """List, or clear, the settings at which jobs have failed."""
    from autotune.hardware.knobs import describe

    store = o.store_of(storage)
    studies = [store.find(study)] if study else store.studies()
    found = [(each.name, failure) for each in studies for failure in each.failures]
    for each in studies if clear else []:
        store.clear_failures(each)
    text = table((name, describe(failure.setting), failure.reason) for name, failure in found)
    document = {"schema": 1, "cleared": clear, "failures": [{"study": name, **f.as_json()} for name, f in found]}
    result(f"{text}\n{counted(len(found), 'failure')}{', now cleared' * clear}.".strip(), document, as_json)

"""The command that shows the whole product in two minutes: `autotune demo`."""

import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import autotune
from autotune.cli import options as o
from autotune.cli.console import result, say, terminal, write_file
from autotune.errors import InputError
from autotune.hardware.sudo import as_caller
from autotune.progress import Update, as_details

if TYPE_CHECKING:
    from autotune.store.recommendation import Recommendation

_STORE = "demo.journal"  # the demo's results are no part of the user's store
_WORKLOAD, _MODEL, _REST_OF_NODE_W = "stencil", "a100", 100
_HERE_S, _WHOLE_S = 20.0, 108.0


def _versions() -> list[str]:
    """Name the demo's workload in up to two of the frameworks that are installed."""
    from autotune.robustness.variants import bundled_variant

    names = (f"{_WORKLOAD}_{suffix}" for suffix in ("jax", "torch", "tf"))
    if not (usable := [name for name in names if not bundled_variant(name).missing]):
        raise InputError("The demo needs a framework to compute with. Run `pip install jax`.")
    return usable[:2]


def _has_power_knob() -> bool:
    from autotune.runners.machine import Machine

    with Machine(say) as machine:
        knobs = machine.ranges.keys() - {"cpu_cores"}
        return machine.source == "measured" and len(machine.claim(knobs)) < len(knobs)


def _say_phases(text: str) -> None:
    (say if isinstance(text, Update) and (text.phase or text.is_detail) else as_details(say))(text)


def _clocks_alone(folder: Path) -> Path:
    """Write a space with one knob, which keeps the demo short."""
    (space := folder / "space.toml").write_text('gpu_clock_mhz = "all"')
    return space


def _tune(versions: list[str], folder: Path, deadline_s: float, simulate: str | None = None) -> "Recommendation":
    """Tune the first version, and check the result on all of them."""
    from autotune.library.script import RunOptions, RunResult, tune_script
    from autotune.runners.live import Limits
    from autotune.search.goal import Goal

    options = RunOptions(
        versions[:1],
        Goal(static_w=_REST_OF_NODE_W, static_source="given") if simulate else Goal(),
        Limits(deadline_s),
        space=str(_clocks_alone(folder)) if simulate else None,
        check_robustness=len(versions) > 1,
        variants=[f"{name}={name}" for name in versions],
        simulate=simulate,
        storage=str(folder / _STORE),
    )
    done = tune_script(options, _say_phases)
    assert isinstance(done, RunResult)
    terminal.close_view()
    return done.recommendation


def demo(
    output: Annotated[Path, Option("--output", "-o", help="Where the report goes.")] = Path("autotune-demo.html"),
    as_json: o.Json = False,
) -> None:
    """Tune a small job: here, and if need be on a simulated server."""
    from autotune.report.page import Rates, render

    began_s, versions, is_real = time.monotonic(), _versions(), _has_power_knob()
    with as_caller():
        temporary = tempfile.TemporaryDirectory()
    with temporary:
        folder = Path(temporary.name)
        say(f"Tuning {versions[0]}, a small bundled job, on this machine.")
        results = [_tune(versions if is_real else versions[:1], folder, began_s + (_WHOLE_S if is_real else _HERE_S))]
        if not is_real:
            say(f"{results[0].brief}\n")
            say("No power knob can be set here. `autotune doctor` shows why.")
            say(f"So here is the same job on a SIMULATED {_MODEL.upper()}: a model gives time and power.")
            results.append(_tune(versions, folder, began_s + _WHOLE_S, _MODEL))
        store = o.store_of(str(folder / _STORE))
        write_file(output, render(store.study(results[-1].study), store, Rates(24), autotune.__version__))
    alone = [] if versions[1:] else ["With a second framework installed, the result is also checked under that one."]
    lines = [
        results[-1].brief,
        *alone,
        "",
        f"The report is in {output}. Now try your own script:",
        "  autotune run train.py",
    ]
    document = {"schema": 1, "results": [each.as_json() for each in results], "report": str(output)}
    result("\n".join(lines), document, as_json, has_headline=True)

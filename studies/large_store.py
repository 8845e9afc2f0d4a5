"""Speed with 1,000 studies and 100,000 trials in SQLite, and of importing sweeps.

python -m studies.large_store [--limit]

With --limit, it also imports a file with the most rows that are allowed, which takes minutes.
"""

import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import optuna

from autotune.hardware.simulated import MODELS, Character
from autotune.search.evidence import observe
from autotune.search.goal import Goal
from autotune.search.strategies import strategy_for
from autotune.search.strategy import SearchStrategy
from autotune.space.space import Space, default_axis
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from autotune.store.store import Store
from autotune.surrogate.knowledge import Knowledge
from autotune.tuner.history import TrialHistory
from studies.common import AUTOTUNE, markdown, publish
from studies.simulated_node import KNOBS, ModelRunner

MODEL, STUDIES, TRIALS = MODELS["a100"], 1000, 100
IMPORTS, AT_THE_LIMIT = [(100_000, 10), (6_000, 300)], (500_000, 10)  # rows and workloads
RANGES = {name: MODEL.ranges()[name] for name in KNOBS}
SPACE = Space.grid(RANGES, {name: default_axis(name, known) for name, known in RANGES.items()})
# Called measured in this throw-away store, since a warm start passes simulated studies over.
IDENTITY = Identity(workload="job", fingerprint="0", hardware=MODEL.hardware, energy_source="measured")


def fill(path: str, runner: ModelRunner) -> None:
    """The product writes one study; SQL multiplies it under other names."""
    history = TrialHistory(store := Store(path), IDENTITY, SPACE.start, runner.measure({}), Goal(), [])
    for n in range(TRIALS):
        history.record("search", setting := SPACE.settings[1 + n % 20 * 40], runner.measure(setting))
    history.summarise(SPACE)
    store.set_recommendation(Recommendation.untuned("job", "edp").model_copy(update={"study": IDENTITY.study}))
    with sqlite3.connect(path) as database:
        for n in range(1, STUDIES):
            first = n * TRIALS
            database.executescript(f"""BEGIN;
                INSERT INTO studies VALUES ({n + 1}, 'job{n}');
                INSERT INTO study_directions SELECT NULL, direction, {n + 1}, objective FROM study_directions LIMIT 1;
                INSERT INTO study_user_attributes SELECT NULL, {n + 1}, key,
                    replace(replace(value_json, '"job"', '"job{n}"'), '"fingerprint": "0"', '"fingerprint": "{n}"')
                    FROM study_user_attributes WHERE study_id = 1;
                INSERT INTO trials SELECT trial_id + {first}, number, {n + 1}, state, datetime_start, datetime_complete
                    FROM trials WHERE trial_id <= {TRIALS};
                INSERT INTO trial_user_attributes SELECT NULL, trial_id + {first}, key, value_json
                    FROM trial_user_attributes WHERE trial_id <= {TRIALS};
                INSERT INTO trial_values SELECT NULL, trial_id + {first}, objective, value, value_type
                    FROM trial_values WHERE trial_id <= {TRIALS};
                COMMIT""")


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def choices_ms(strategy: SearchStrategy, runner: ModelRunner) -> str:
    """Time each choice of one whole search. The slowest is the first of a stage, which builds its model."""
    taken = []
    for _ in range(strategy.default_trials):
        began = time.perf_counter()
        setting = strategy.ask()
        taken.append(1e3 * (time.perf_counter() - began))
        if setting is None:
            break
        strategy.tell(setting, observe(setting, runner.measure(setting), strategy.baseline))
    return f"{median(taken):.0f} ms (slowest {max(taken):.0f})"


def import_s(rows: int, workloads: int, storage: str) -> str:
    """Time the whole command `autotune import` on a generated sweep of two knobs, into a new store."""
    noise, lines = random.Random(0), ["workload,is_default,gpu_clock_mhz,gpu_cap_w,time_s,energy_j,counter_gpu_busy"]
    for n in range(rows):
        workload, setting = n % workloads, n // workloads % 200
        mhz, cap_w = 1410 - 30 * (setting % 25), 400 - 25 * (setting // 25)
        time_s = (0.5 + 705 / mhz) * noise.lognormvariate(0, 0.01)
        energy_j = time_s * min(cap_w, 90 + 260 * (mhz / 1410) ** 3)
        lines.append(f"job{workload},{int(not setting)},{mhz},{cap_w},{time_s:.6g},{energy_j:.6g},{noise.random():.3f}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.csv").write_text("\n".join(lines))
        command = [*AUTOTUNE, "import", f"{folder}/sweep.csv", "--storage", f"{folder}/{storage}"]
        return f"{seconds(lambda: subprocess.run(command, check=True, capture_output=True)):.1f} s"


def imports(sizes: list[tuple[int, int]]) -> str:
    rows = [
        [f"{rows:,}", workloads, import_s(rows, workloads, "studies.db"), import_s(rows, workloads, "studies.journal")]
        for rows, workloads in sizes
    ]
    return markdown([["Rows", "Workloads", "Into SQLite", "Into a journal"], *rows])


def main(*, to_the_limit: bool) -> None:
    runner, strategies = ModelRunner(MODEL, Character(), 0), []
    with tempfile.TemporaryDirectory() as folder:
        fill(path := f"{folder}/studies.db", runner)
        baseline = replace(runner.measure({}), time_s=2)

        def warm_start() -> None:
            history = TrialHistory(
                Store(path), IDENTITY.model_copy(update={"fingerprint": "new"}), SPACE.start, baseline, Goal(), []
            )
            strategies.append(strategy_for("surrogate", SPACE, Goal(), baseline, history.knowledge()))

        peer_s = seconds(lambda: optuna.get_all_study_summaries(f"sqlite:///{path}", include_best_trial=False))
        rows = [
            ["", "autotune", "Optuna alone"],
            [
                "Finding a study's recommendation",
                f"{seconds(lambda: Store(path).study('job500').recommendation):.2f} s",
                "",
            ],
            [
                "Finding the latest one",
                f"{seconds(lambda: Store(path).latest()):.2f} s",
                f"listing summaries: {peer_s:.1f} s",
            ],
            ["Warm start", f"{seconds(warm_start):.2f} s", ""],
            [
                "Choosing the next setting",
                choices_ms(strategies[0], runner),
                "TPE, with no history: "
                + choices_ms(strategy_for("tpe", SPACE, Goal(), baseline, Knowledge()), runner),
            ],
        ]
    about = f"Measured, on {STUDIES} generated studies of {TRIALS} trials, with {len(SPACE.settings)} settings."
    about_imports = "Measured: the whole command `autotune import`, on generated sweeps."
    command, sizes = ("--limit", [*IMPORTS, AT_THE_LIMIT]) if to_the_limit else ("", IMPORTS)
    publish("large_store", command, "A large store", about, markdown(rows), about_imports, imports(sizes))


if __name__ == "__main__":
    main(to_the_limit="--limit" in sys.argv)

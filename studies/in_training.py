"""Whole-job EDP of tuning inside a training, beside Zeus: python -m studies.in_training TESTBED SWEEPS ZEUS_PYTHON"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, median

from autotune.runners.replay import Recording
from autotune.search.goal import Goal
from autotune.store.sweep_file import read_sweep
from studies.common import AUTOTUNE, Testbed, markdown, publish

STEPS = "1200"
RUNS = 3
SLOW_IMPORT = """
import sys, time

class SlowDisk:
    def find_spec(self, name, *_):
        time.sleep(10 * (name == "optuna"))

sys.meta_path.insert(0, SlowDisk())
"""
CASES = [
    ("a100-clock-cap", "babelstream-benchmarks"),
    ("a100-clock-cap", "breeze-benchmarks"),
    ("a40-training-cap", "imagenet-resnet50-b256-adadelta"),
    ("a40-training-cap", "squad-bert_base_uncased-b32-adamw"),
    ("v100-training-cap", "librispeech-deepspeech2-b64-adamw"),
]
NOTHING_TO_GAIN = [("cpu-languages-cap", "c-binary-trees"), ("cpu-languages-cap", "go-k-nucleotide")]


def whole_job_edp(
    testbed: Testbed, case: tuple[str, str], command: list[str], *options: str, home: str | None = None
) -> float:
    report, _ = testbed.play(*case, command, *options, home=home)
    if (
        report["exit_code"]
        or "AutotuneWarning" in report["stderr"]
        or ("zeus-edp" not in command and report["left_changed"])
    ):
        raise RuntimeError(report)
    return float(report["job_edp_vs_default"])


def compare(testbed: Testbed, zeus_python: str, case: tuple[str, str]) -> list[float]:
    recording = Recording(read_sweep(testbed.sweeps / f"{case[0]}.csv"), case[1])
    best = min(recording.space.settings, key=lambda setting: recording.regret(setting, Goal()))
    library, zeus = [sys.executable, testbed.job, "library", STEPS], [zeus_python, testbed.job, "zeus-edp", STEPS]
    with tempfile.TemporaryDirectory() as home:
        first = [whole_job_edp(testbed, case, library, home=home if not run else None) for run in range(RUNS)]
        second = whole_job_edp(testbed, case, library, home=home)
        saved = next(Path(home, "recommendations").iterdir())
        saved.write_text(json.dumps(json.loads(saved.read_text()) | {"setting": best}))
        plain = [sys.executable, testbed.job, "plain", STEPS]
        fixed = whole_job_edp(testbed, case, [*AUTOTUNE, "exec", str(saved), "--", *plain])
        Path(home, "sitecustomize.py").write_text(SLOW_IMPORT)
        slow = whole_job_edp(testbed, case, ["sh", "-c", 'PYTHONPATH="$0:$PYTHONPATH" exec "$@"', home, *library])
    waiting = [whole_job_edp(testbed, case, command, "--shape", "input-bound") for command in (library, zeus)]
    return [median(first), slow, second, whole_job_edp(testbed, case, zeus), fixed, *waiting]


def main(testbed: Testbed, zeus_python: str) -> None:
    library = [sys.executable, testbed.job, "library", STEPS]
    with ThreadPoolExecutor(len(CASES) + 1) as pool:
        pending = []
        for case in CASES:  # the jobs sleep, so they can overlap; only their start-ups need a core
            pending.append(pool.submit(compare, testbed, zeus_python, case))
            time.sleep(13)
        results = [each.result() for each in pending]
        idle = list(pool.map(lambda case: whole_job_edp(testbed, case, library), NOTHING_TO_GAIN))
    rows = [[*case, *(f"{value:.3f}" for value in values)] for case, values in zip(CASES, results, strict=True)]
    means = ["", "Geometric mean", *(f"{geometric_mean(column):.3f}" for column in zip(*results, strict=True))]
    header = ["Sweep", "Workload", "autotune, empty store", "The same, imports take 10 s more", "autotune, second run"]
    header += ["Zeus 0.16", "Best fixed setting", "Input-bound: autotune", "Input-bound: Zeus"]
    publish(
        "in_training",
        "TESTBED SWEEPS ZEUS_PYTHON",
        "Tuning inside a training",
        f"Replayed. EDP of the whole {STEPS}-step job (a minute), search included, against the default. The first "
        f"column is the median of {RUNS} runs, and the others are one run each; the workloads run side by side. "
        "An untuned job reads about 1.01. Zeus chooses by EDP, and tunes the cap alone.",
        markdown([header, *rows, means]),
        "Where the default is best, the search is pure cost:",
        markdown(
            [["Sweep", "Workload", "autotune"], *([*c, f"{e:.3f}"] for c, e in zip(NOTHING_TO_GAIN, idle, strict=True))]
        ),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()), sys.argv[3])

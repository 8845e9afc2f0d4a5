"""A setting for each GPU inside a training, beside Zeus: python -m studies.per_gpu TESTBED SWEEPS ZEUS_PYTHON"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from studies.common import Testbed, markdown, publish

STEPS = "3600"
CASES = [
    ("a100-stage-clock", "bloom-stage0-backward", "1,0.83,0.84,0.84"),
    ("a40-training-cap", "squad-bert_base_uncased-b32-adamw", "1,0.76,0.77,0.77,0.76,0.77,0.76,0.95"),
    ("v100-training-cap", "librispeech-deepspeech2-b64-adamw", "0.85,0.84,1,0.89"),
]
BALANCED = "1,1,1,1"
SIDE_BY_SIDE = 3


def play(testbed: Testbed, sweep: str, workload: str, loads: str, command: list[str]) -> dict[str, Any]:
    report, _ = testbed.play(sweep, workload, command, "--loads", loads, "--seed", "1")
    is_ours = "library" in command
    if is_ours and (report["exit_code"] or report["left_changed"] or "AutotuneWarning" in report["stderr"]):
        raise RuntimeError(report)
    return report


def edp_of(report: dict[str, Any]) -> str:
    return "fails" if report["exit_code"] else f"{report['job_edp_vs_default']:.3f}"


def main(testbed: Testbed, zeus_python: str) -> None:
    ours, zeus = [sys.executable, testbed.job, "library", STEPS], [zeus_python, testbed.job, "zeus-edp", STEPS]
    turned_off = ["env", "AUTOTUNE_PER_GPU=0", *ours]
    runs = [(*case, command) for case in CASES for command in (ours, zeus)]
    runs += [(*case[:2], BALANCED, command) for case in CASES for command in (ours, turned_off)]
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        pending = []
        for run in runs:  # the jobs sleep, so they can overlap; only their start-ups need a core
            pending.append(pool.submit(play, testbed, *run))
            time.sleep(10)
        reports = [each.result() for each in pending]
    pairs = list(zip(reports[::2], reports[1::2], strict=True))
    uneven = [
        [
            *case,
            f"{own['last_setting_regret']:.1%}",
            edp_of(own),
            edp_of(peer),
            f"{own['best_uniform_edp_vs_default']:.3f}",
            f"{own['best_edp_vs_default']:.3f}",
        ]
        for case, (own, peer) in zip(CASES, pairs, strict=False)
    ]
    even = [[*case[:2], edp_of(on), edp_of(off)] for case, (on, off) in zip(CASES, pairs[len(CASES) :], strict=True)]
    header = ["Sweep", "Workload", "Loads", "Regret of our last setting", "autotune", "Zeus 0.16"]
    publish(
        "per_gpu",
        "TESTBED SWEEPS ZEUS_PYTHON",
        "A setting for each GPU",
        f"Replayed, one run each with an empty store. EDP of the whole {STEPS}-step job (3 minutes), search included, "
        "against the default. The last two columns are the limits for a setting that is held from the first step. "
        "Zeus is its power-limit optimizer, choosing one cap by EDP; Perseus needs an instrumented pipeline engine.",
        markdown([[*header, "Best single setting", "Best for each GPU"], *uneven]),
        "With equal loads, looking for slack is pure cost:",
        markdown([["Sweep", "Workload", "autotune", "With `AUTOTUNE_PER_GPU=0`"], *even]),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()), sys.argv[3])

"""`exec --tune` in front of an unedited job: python -m studies.exec_tune TESTBED SWEEPS"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from studies.common import AUTOTUNE, Testbed, markdown, publish

STEPS = 2400
GPU_BOTH = ("a100-clock-cap", "breeze-benchmarks")
MACHINES = (GPU_BOTH, ("v100-training-cap", "librispeech-deepspeech2-b64-adamw"), ("ryzen-npb-freq", "cg.C"))
SUMMARY = re.compile(r"and ([\d,.]+) J \(measured\)(?:.*included: ([\d,]+) J (less|more))?")


def row(testbed: Testbed, machine: tuple[str, str], steps: int, status: int, fault: str, home: str) -> list[object]:
    job = [sys.executable, testbed.job, "plain", str(steps)]
    job = ["sh", "-c", f'"$@"; exit {status}', "sh", *job] if status else job
    report, output = testbed.play(*machine, [*AUTOTUNE, "exec", "--tune", "--", *job], *fault.split(), home=home)
    claims = SUMMARY.search(report["stderr"])
    assert claims, report["stderr"]
    saved_j = report["job_j"] / report["job_joules_vs_default"] - report["job_j"]
    return [
        machine[0],
        fault or ("stored" if "rechecked" in report["stderr"] else ""),
        f"{report['last_setting_regret']:.1%}",
        f"{report['job_edp_vs_default']:.3f} ({report['best_edp_vs_default']:.3f})",
        f"{claims[1]} / {report['job_j']:,.0f}",
        f"{'-' * (claims[3] == 'more')}{claims[2] or 'none'} / {saved_j:,.0f}",
        "same" if output == "".join(f"step {n}\n" for n in range(steps)) else "DIFFERENT",
        f"{report['exit_code']} / {status}",
        report["left_changed"] or "nothing",
    ]


def rows_of(testbed: Testbed, machine: tuple[str, str] | None) -> list[list[object]]:
    with tempfile.TemporaryDirectory() as home:
        if machine:
            return [row(testbed, machine, STEPS, 0, "", home) for _ in range(2 if machine == GPU_BOTH else 1)]
        return [row(testbed, GPU_BOTH, STEPS, 3, "--fault denied", home)]


def main(testbed: Testbed) -> None:
    with ThreadPoolExecutor(4) as pool:
        rows = [
            each for rows in pool.map(lambda machine: rows_of(testbed, machine), [*MACHINES, None]) for each in rows
        ]
    figures = ["Regret at the end", "Whole-job EDP (limit)", "Joules: ours / true", "Saved: ours / true"]
    publish(
        "exec_tune",
        "TESTBED SWEEPS",
        "Tuning the real run",
        f"Replayed. The job prints {STEPS} lines `step N` and knows of no tuner; no option is given. One run each.",
        markdown([["Sweep", "Case", *figures, "Output", "Status: ours / the job's", "Left changed"], *rows]),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))

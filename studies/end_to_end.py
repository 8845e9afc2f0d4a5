"""`autotune run` and `measure` on played-back machines: python -m studies.end_to_end TESTBED SWEEPS"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from autotune.hardware.knobs import describe
from studies.common import AUTOTUNE, Testbed, markdown, publish

GPU_CAP, GPU_BOTH = ("v100-training-cap", "librispeech-deepspeech2-b64-adamw"), ("a100-clock-cap", "breeze-benchmarks")
CPU_FREQUENCY, CPU_CAP = ("ryzen-npb-freq", "cg.C"), ("cpu-stream-cap", "stream-triad")
MACHINES = (GPU_CAP, GPU_BOTH, CPU_FREQUENCY, CPU_CAP)
CASES = [
    *((machine, mode, "") for machine in MACHINES for mode in ("jax", "marked", "plain")),
    (GPU_BOTH, "marked", "--kill-after-changes 2"),
    (CPU_FREQUENCY, "marked", "--kill-after-changes 2"),
    (GPU_CAP, "marked", "--fault preset-cap"),
    (GPU_CAP, "marked", "--fault no-energy-counter"),
    (GPU_BOTH, "marked", "--fault denied"),
    (GPU_BOTH, "marked", "--gpus 4"),
    (GPU_BOTH, "jax", "--crash-below 1150"),
]


def tuned(testbed: Testbed, machine: tuple[str, str], mode: str, options: str) -> list[object]:
    from recording import Recording  # type: ignore[import-not-found]  # the testbed's own account of the truth

    progress = ["--progress", r"step \d+"] * (mode == "plain")
    command = [*AUTOTUNE, "run", "--json", "--no-robustness", *progress, testbed.job, "--", mode, "100000"]
    report, output = testbed.play(*machine, command, *options.split())
    outside = [report["left_changed"] or "nothing", " ".join(report["gpus_written"]), f"{report['wall_s']:.0f}"]
    if not output:
        return [machine[0], mode, options, f"exit {report['exit_code']}", "", "", "", "", "", *outside]
    result, truth = json.loads(output), Recording(testbed.sweeps / f"{machine[0]}.csv", machine[1])
    start = {name: value for name, value in result["start"].items() if name in truth.knobs}
    regret = truth.regret(start | result["setting"])
    claimed = "{ratio:.3f} ({low:.3f} to {high:.3f})".format(**result["change"]["edp"])
    true_edp = f"{(1 + regret) / (1 + truth.regret(start)):.3f}"
    found = [result["verdict"], describe(result["setting"]), result["trials"], claimed, true_edp, f"{regret:.1%}"]
    return [machine[0], mode, options, *found, *outside]


def measured(testbed: Testbed, machine: tuple[str, str]) -> list[object]:
    report, output = testbed.play(*machine, [*AUTOTUNE, "measure", "--json", testbed.job, "--", "marked", "200"])
    ours_j = json.loads(output)["energy_j"]
    return [machine[0], f"{ours_j:.0f}", f"{report['job_j']:.0f}", f"{ours_j / report['job_j'] - 1:+.2%}"]


def main(testbed: Testbed) -> None:
    sys.path.append(str(testbed.folder))
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda case: tuned(testbed, *case), CASES))
    header = ["Sweep", "Job", "Fault", "Verdict", "Setting", "Trials", "EDP claimed", "True EDP", "Regret"]
    publish(
        "end_to_end",
        "TESTBED SWEEPS",
        "Tuning played-back machines",
        "Replayed: recorded sweeps behind real NVML and sysfs calls. One run each, with an empty store.",
        markdown([[*header, "Left changed", "GPUs written", "Seconds"], *runs]),
        "`autotune measure` on a 10 s job. The testbed leaves out the job's start-up, which `measure` includes.",
        markdown([["Sweep", "Our joules", "Testbed's joules", "Error"], *(measured(testbed, m) for m in MACHINES)]),
    )


if __name__ == "__main__":
    main(Testbed(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))

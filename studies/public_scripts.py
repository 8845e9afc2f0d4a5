"""Other people's scripts, unedited, alone and under `exec --tune`: python -m studies.public_scripts CASES.toml"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from studies.common import AUTOTUNE, markdown, publish

SEEDED = (
    "import random, runpy, sys, numpy; random.seed(0); numpy.random.seed(0); {}; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)
OWN_LINE = re.compile(r"^autotune: .*\n", re.MULTILINE)
SUMMARY = re.compile(r"(\d+) steps of (\S+) s, counting (.*?)\.(?: Against|$)", re.MULTILINE)


@dataclass(frozen=True)
class Case:
    """One table of the cases file."""

    name: str
    source: str
    folder: str
    """Holds the script and its inputs. Each run gets a fresh copy."""
    command: str
    pace: str
    """Finds the script's own pace: a group `ms` in its own words, else a count `n`, else lines, as they arrive."""
    steps_each: float = 1
    """Steps for each unit of that count, or for each line."""
    timings: str = "$^"
    """What differs between two plain runs as well."""
    stamped_files: str = "$^"
    """The files that hold the time of day. Only their number is compared."""
    seed: str = ""
    """For a script that takes no seed: the statement that seeds its framework first."""
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """What one run wrote, with the arrival time of each piece of its output."""

    pieces: Sequence[tuple[float, str]]
    files: Mapping[str, str]

    @property
    def text(self) -> str:
        return "".join(piece for _, piece in self.pieces)


def run(case: Case, prefix: Sequence[str], scratch: Path) -> Run:
    folder = scratch / "work"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(case.folder, folder)
    python = [sys.executable, *(["-c", SEEDED.format(case.seed)] if case.seed else [])]
    env = {**os.environ, "AUTOTUNE_HOME": str(scratch / "home"), "PYTHONUNBUFFERED": "1", **case.env}
    command = [*prefix, *python, *shlex.split(case.command)]
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        assert job.stdout
        pieces = []
        while data := os.read(job.stdout.fileno(), 1 << 16):
            pieces.append((time.monotonic(), data.decode(errors="replace")))
    if job.returncode:
        raise RuntimeError("".join(piece for _, piece in pieces)[-3000:])
    written = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {}
    for number, path in enumerate(written):
        name = str(path.relative_to(folder))
        is_stamped = re.search(case.stamped_files, name)
        files[str(number) if is_stamped else name] = "" if is_stamped else hashlib.sha256(path.read_bytes()).hexdigest()
    return Run(pieces, files)


def comparable(case: Case, done: Run) -> list[str]:
    """Return the output as it stays on a terminal, without our lines and the script's timings."""
    lines = (line.rpartition("\r")[2] for line in OWN_LINE.sub("", done.text).split("\n"))
    return [re.sub(case.timings, "", line).rstrip() for line in lines]


def own_step_s(case: Case, done: Run) -> float:
    found = [(at_s, match.groupdict()) for at_s, piece in done.pieces for match in re.finditer(case.pace, piece)]
    if "ms" in found[0][1]:
        return fmean(float(groups["ms"]) for _, groups in found[1:]) / 1e3  # the first holds the start-up
    (first_s, first), (last_s, last) = found[0], found[-1]
    units = int(last["n"]) - int(first["n"]) if "n" in first else len(found) - 1
    return (last_s - first_s) / (units * case.steps_each)


def row(case: Case) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        alone = run(case, [], Path(scratch))
        tuned = run(case, [*AUTOTUNE, "exec", "--tune", "--simulate", "a100", "--"], Path(scratch))
    steps, step_s, counted = SUMMARY.findall(tuned.text)[-1]
    own_s = own_step_s(case, tuned)
    differing = [
        pair for pair in zip(comparable(case, alone), comparable(case, tuned), strict=False) if len({*pair}) > 1
    ]
    print(case.name, *differing[:3], *OWN_LINE.findall(tuned.text), sep="\n  ", flush=True)
    sameness = (comparable(case, alone) == comparable(case, tuned), alone.files == tuned.files)
    paces = [f"{1e3 * float(step_s):.3g}", f"{1e3 * own_s:.3g}", f"{float(step_s) / own_s - 1:+.1%}"]
    return [case.name, counted, steps, *paces, *("same" if is_same else "DIFFERENT" for is_same in sameness)]


def main(file: Path, names: Sequence[str]) -> None:
    cases = [Case(**table) for table in tomllib.loads(file.read_text())["case"]]
    rows = [row(case) for case in cases if not names or case.name in names]
    if names:
        return print(markdown([[""] * 8, *rows]))
    commands = (
        [case.name, case.source, f"`{case.command}`" + ", seeded from outside" * bool(case.seed)] for case in cases
    )
    publish(
        "public_scripts",
        "CASES.toml",
        "Public scripts",
        "Measured on the CPU, under `exec --tune --simulate a100`, one run each. Both paces are of that run. "
        "Output and files are compared with a plain run's, without the script's own timings. "
        "Inputs are small and synthetic. Our pace leaves out compilation, so a script that compiles is timed from "
        "after its first epoch or report.",
        markdown([["Script", "Counted", "Steps", "Our ms", "Its own ms", "Difference", "Output", "Files"], *rows]),
        markdown([["Script", "From github.com", "Run as"], *commands]),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

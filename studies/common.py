"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.hardware.discovery import hardware_of
from autotune.hardware.inventory import Inventory

RESULTS = Path(__file__).with_name("results")
AUTOTUNE = (sys.executable, "-m", "autotune")


def markdown(rows: Iterable[Sequence[object]]) -> str:
    header, *body = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([header, "|---" * (header.count(" | ") + 1) + "|", *body])


def publish(name: str, command: str, title: str, *parts: str) -> None:
    made = f"Made by `python -m studies.{name}{' ' * bool(command)}{command}` on {hardware_of(Inventory())['cpu']}."
    text = "\n\n".join([f"# {title}", made, *parts]) + "\n"
    (RESULTS / f"{name}.md").write_text(text)
    print(text)


@dataclass(frozen=True)
class Testbed:
    """An outside program that plays a recorded sweep back behind real NVML and sysfs calls, and scores the run."""

    folder: Path
    sweeps: Path

    @property
    def job(self) -> str:
        return str(self.folder / "job.py")

    def play(
        self, sweep: str, workload: str, command: Sequence[str], *options: str, home: str | None = None
    ) -> tuple[dict[str, Any], str]:
        """The testbed's report and the command's output. The store is empty unless `home` is given."""
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.json")
            start = [sys.executable, str(self.folder / "testbed"), str(self.sweeps / f"{sweep}.csv"), workload]
            env = os.environ | {"AUTOTUNE_HOME": home or scratch}
            done = subprocess.run(
                [*start, "--report", str(report), *options, "--", *command], env=env, capture_output=True, text=True
            )
            if not report.exists():
                raise RuntimeError(done.stderr)
            return json.loads(report.read_text()) | {"stderr": done.stderr}, done.stdout

"""The `slurm` command."""

import shlex
import sys
from typing import Annotated

from typer import Argument

from autotune import paths
from autotune.cli import options as o
from autotune.cli.console import result
from autotune.units import one_of


def slurm(script: Annotated[str, Argument(metavar="job|prolog|epilog")], as_json: o.Json = False) -> None:
    """Print a batch script to submit, or a prolog or epilog for the cluster."""
    template = paths.PACKAGE / "slurm" / f"{one_of(script, ('job', 'prolog', 'epilog'), 'script')}.sh"
    text = template.read_text().replace("@AUTOTUNE@", f"{shlex.quote(sys.executable)} -P -m autotune").rstrip()
    result(text, {"schema": 1, "script": text}, as_json)

"""Which technique wins, on this machine and on a simulated one: python -m studies.techniques"""

import os
import subprocess
import tempfile

from studies.common import AUTOTUNE, publish

PAIRS = [f"{name}_{framework}" for name in ("gemm", "triad") for framework in ("jax", "tf")]


def table(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as home:
        printed = subprocess.check_output(
            [*AUTOTUNE, "techniques", *arguments], env=os.environ | {"AUTOTUNE_HOME": home}, text=True
        )
    return f"```\n$ {' '.join(['autotune techniques', *arguments])}\n{printed}```"


if __name__ == "__main__":
    here = "With no power knob and no sensor here, `all` is `cpu_cores`. Time is measured, and energy estimated."
    simulated = "A simulated Xeon. The workloads' real pace on this machine, with its noise, goes through the model."
    publish("techniques", "", "Which technique wins", here, table(), simulated, table("--simulate", "xeon", *PAIRS))

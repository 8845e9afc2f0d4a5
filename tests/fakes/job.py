"""A training loop whose steps take as long as the stand-in GPU's setting says."""

import argparse
import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

from gpus import Host

import autotune

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["marked", "plain", "library"])
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--crash-below", type=float, default=0, help="a share of full speed")
parser.add_argument("--nan-below", type=float, default=0)
parser.add_argument("--pid-file", type=Path)
parser.add_argument("--strict", action="store_true")
parser.add_argument("--fork", action="store_true", help="leave a child running, as a data loader does")
parser.add_argument("--steps-from-file", action="store_true", help="so that two runs have the same arguments")
args = parser.parse_args()
if args.steps_from_file:
    args.steps = int(Path("steps").read_text())
host = Host.at(os.environ["FAKE_NVML"])
card = host.cards[0] if host.count else SimpleNamespace(speed=1, slowdown=1)

library = args.mode == "library"
with autotune.tuning(total_steps=args.steps, strict=args.strict) if library else contextlib.nullcontext() as tuner:
    if args.fork and not os.fork():
        time.sleep(20)
        os._exit(0)
    if args.pid_file:
        args.pid_file.write_text(str(os.getpid()))
    due = time.monotonic()
    for n in range(args.steps):
        if card.speed < args.crash_below:
            os.abort()
        if card.speed < args.nan_below:
            print("loss: nan")
        due += 0.02 * card.slowdown  # against a schedule, so that a busy test machine does not slow the pace
        time.sleep(max(0, due - time.monotonic()))
        if args.mode == "plain":
            print("step", n)
        else:
            (tuner or autotune).step()
print("finished", tuner.recommendation.model_dump_json() if tuner and tuner.recommendation else "")

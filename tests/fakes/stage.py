"""One of two stages of a pipeline: it works for as long as its GPU's setting says, and then waits for the other."""

import os
import sys
import time

from gpus import Host

import autotune

rank = int(os.environ["SLURM_PROCID"])
card, load = Host.at(os.environ["FAKE_NVML"]).cards[0], float(sys.argv[1 + rank])
to_other, from_other = (os.open(f"barrier-{n}", os.O_RDWR) for n in (1 - rank, rank))
while True:
    time.sleep(0.04 * load * card.slowdown)
    os.write(to_other, b".")
    os.read(from_other, 1)
    autotune.step()

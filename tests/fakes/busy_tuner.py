"""A tuner that does nothing but run a job and change settings, as fast as it can."""

import random
import sys

from autotune.errors import AutotuneError
from autotune.job.target import Target
from autotune.runners.machine import Machine

rng = random.Random(sys.argv[1])
try:
    with Machine(print) as machine, machine.launch(Target(("sleep", "600"))) as observer:
        ranges = {name: known for name, known in machine.ranges.items() if name != "cpu_cores"}
        machine.claim(ranges)
        observer.job.start()
        print("ready", flush=True)
        while not observer.job.poll()[1]:
            machine.apply({name: rng.choice(known.values) for name, known in ranges.items() if rng.random() < 0.7})
except AutotuneError as error:
    sys.exit(str(error))

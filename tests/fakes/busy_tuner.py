"""A tuner that does nothing but run a job and change settings, as fast as it can."""

import random
import sys

from autotune.errors import AutotuneError
from autotune.measure.target import Target
from autotune.search.site import Site

rng = random.Random(sys.argv[1])
try:
    with Site(print) as site, site.launch(Target(("sleep", "600"))) as observer:
        ranges = {name: known for name, known in site.ranges.items() if name != "cpu_cores"}
        site.claim(ranges)
        observer.job.start()
        print("ready", flush=True)
        while not observer.job.poll()[1]:
            site.apply({name: rng.choice(known.values) for name, known in ranges.items() if rng.random() < 0.7})
except AutotuneError as error:
    sys.exit(str(error))

"""Starts 16 workers at once. Each reserves and reports trials as a search does, and prints each id once stored."""

import os
import sys
import time

from autotune.store.durable import DurableStore
from autotune.store.records import Identity, Measured, Reservation, Trial

IDENTITY = Identity(workload="job", fingerprint="f", hardware={"gpu": "A"}, energy_source="measured")
MEASURED = Measured(time_s=1, watts={"gpu-0": 100})


def work(url, number, trials):
    store = DurableStore(url, lambda _: None, takes_turns=True)
    store.open(IDENTITY)
    for n in range(trials):
        mine = Reservation(setting={"gpu_cap_w": 100 * number + n}, start={}, until=time.time() + 300)
        store.reserve(IDENTITY.study, lambda *_, mine=mine: mine)
        if number < 2 and n == 2:
            store.send()
            os.kill(os.getpid(), 9)
        time.sleep(0.1)
        trial = Trial(id=mine.id, phase="search", setting=mine.setting, start={}, measured=MEASURED, baseline=MEASURED)
        store.add_trial(IDENTITY.study, trial, 1.0)
        os.write(1, f"{trial.id}\n".encode())
    store.close()


if __name__ == "__main__":
    for number in range(16):
        if not os.fork():
            work(sys.argv[1], number, int(sys.argv[2]))
            os._exit(0)
    sys.exit(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(16)) != [-9, -9, *[0] * 14])

"""An invented sweep: jobs that differ in how much they follow the clock, which one counter shows."""

import numpy as np

from autotune.store.sweep_file import Row, Sweep


def invented_sweep(families=8):
    rng, rows = np.random.default_rng(0), []
    for number, share in enumerate(np.linspace(0.05, 1, families).tolist()):
        for mhz in range(1400, 500, -100):
            speed = mhz / 1400
            time_s, watts = 1 - share + share / speed, 90 + 160 * speed**3
            counters = {
                "mem_busy": 1 - share,
                "flop_count_sp": 1e9 * watts * time_s,
                "ipc": watts / 100,
                "warp_size": 32,
            }
            counters["noise"] = rng.random()
            rows.append(
                Row(
                    f"job{number}",
                    f"family{number}",
                    mhz == 1400,
                    {"gpu_clock_mhz": mhz},
                    time_s,
                    time_s * watts,
                    counters,
                )
            )
    return Sweep("invented", rows)

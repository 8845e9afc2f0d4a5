"""CPU energy through pyRAPL, for those who want figures from the same library as their other tools."""

import logging
from functools import partial

from autotune.errors import MachineError
from autotune.hardware.drivers import powercap
from autotune.hardware.meters import CounterMeter, Meter


def meters() -> list[Meter]:
    """Build a meter for each package and DRAM domain that pyRAPL can read."""
    # Without a handler, pyRAPL's warnings at import would configure the root logger.
    quiet = logging.NullHandler()
    logging.root.addHandler(quiet)
    try:
        import pyRAPL

        sensor = pyRAPL.sensor.Sensor()
        readings = sensor.energy()
    except ImportError:
        raise MachineError("pyRAPL is not installed. Run `pip install pyRAPL`, or use --meter powercap.") from None
    except Exception as error:  # it leaks whatever its file reads raise
        raise MachineError(f"pyRAPL cannot read RAPL here ({error!r}). `autotune doctor` shows why.") from error
    finally:
        logging.root.removeHandler(quiet)

    def read_j(index: int) -> float | None:
        try:
            return float(sensor.energy()[index]) / 1e6
        except (OSError, ValueError):
            return None

    zones = powercap.zones()  # pyRAPL knows nothing of wraps, so the ranges come from powercap
    domains = {i: f"{('package', 'dram')[i % 2]}-{i // 2}" for i, reading in enumerate(readings) if reading >= 0}
    return [
        CounterMeter(name, "pyRAPL", partial(read_j, i), 0.01, powercap.wrap_j(zones[name]) if name in zones else None)
        for i, name in domains.items()
    ]

"""NVIDIA's persistence mode. Without it the driver unloads when its last client ends, and forgets every setting."""

from autotune.errors import MachineError
from autotune.hardware.device_knob import Knob, State
from autotune.hardware.drivers import nvml
from autotune.hardware.inventory import Inventory
from autotune.hardware.values import Range, Value


class PersistenceMode(Knob):
    """Whether one GPU's driver stays loaded with no client. It is journalled like a knob, but no setting names it."""

    name = "gpu_persistence_mode"

    def __init__(self, gpu: nvml.Gpu) -> None:
        self._gpu, self.device = gpu, gpu.uuid
        self.range = Range(("off", "on"), "off")

    def is_off(self) -> bool:
        """Tell whether the driver reports the mode, and as off."""
        return bool(self._gpu.get("PersistenceMode") == 0)

    def read(self) -> State:
        if (mode := self._gpu.get("PersistenceMode")) is None:
            raise MachineError(f"The persistence mode of {self.device} cannot be read. Check the card with nvidia-smi.")
        return [mode]

    def _write(self, value: Value) -> None:
        self._restore([1 if value == "on" else 0])

    def _restore(self, state: State) -> None:
        if state != self.read():
            self._gpu.set("SetPersistenceMode", int(state[0]))

    def _probe(self) -> None:
        self._gpu.set("SetPersistenceMode", int(self.read()[0]))


def persistence_modes(found: Inventory) -> list[PersistenceMode]:
    """Return the mode of each NVIDIA GPU that can be tuned."""
    return [PersistenceMode(gpu) for gpu in found.tunable(nvml.Gpu)]

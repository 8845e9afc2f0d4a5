"""What root allows the users of the elevated guard."""

import os
import pwd
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError, MachineError
from autotune.hardware.drivers import amdgpu
from autotune.hardware.guard.ceilings import is_above
from autotune.hardware.guard.persistence import PersistenceMode
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import SPECS, UNITS, Value, parse_setting
from autotune.units import one_of


@dataclass(frozen=True)
class Policy:
    """The users, knobs, devices and values that `policy.toml` allows."""

    users: list[str] = field(default_factory=list)
    knobs: list[str] = field(default_factory=lambda: list(UNITS))
    devices: list[str] | None = None
    floors: dict[str, Value] = field(default_factory=dict)
    ceilings: dict[str, Value] = field(default_factory=dict)
    hold: bool = False
    """Whether `autotune apply` may leave a setting in force."""
    fakes: dict[str, str] = field(default_factory=dict)
    """For tests: `library` is loaded as NVML, `state` replaces /run/autotune, and the rest are variables."""
    uid: int = -1

    @classmethod
    def read(cls, path: Path, uid: int) -> "Policy":
        """Read the policy for one user. Raises MachineError if it is invalid, or does not name them."""
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            limits = {key: parse_setting(document.get(key, {})) for key in ("floors", "ceilings")}
            knobs = [one_of(name, UNITS, "knob") for name in document.get("knobs", UNITS)]
            document.update(limits, knobs=knobs, uid=uid)
            policy = cls(**document)
            are_lists = isinstance(policy.users, list) and isinstance(policy.devices or [], list)
            if not are_lists or not isinstance(policy.hold, bool):
                raise TypeError("users and devices are lists, and hold is true or false")
            user = pwd.getpwuid(uid).pw_name
        except (OSError, ValueError, TypeError, KeyError, AttributeError, InputError) as error:
            raise MachineError(f"The guard's policy {path} cannot be used ({error}). Ask an administrator.") from None
        if user not in policy.users:
            raise MachineError(f"{user} may not use the elevated guard. An administrator can add them to {path}.")
        return policy

    def refusal(self, name: str, device: str, found: Inventory) -> str | None:
        """Return the reason that the user may not set a knob of a device, or None if they may."""
        gpus = found.gpus_under(device)
        if name not in (*self.knobs, PersistenceMode.name) or not self._allows(device, gpus):
            return "the site's policy does not allow it. Ask an administrator."
        listings = (listing for used, listing in found.tenants.items() if found.gpu_of.get(used) in gpus)
        if not all(self._is_users_own(pid) for listing in listings for pid in listing()):
            return f"another user is using {device}. Wait for their job, or choose another GPU."
        return None

    def _allows(self, device: str, gpus: set[str]) -> bool:
        """Tell whether a device is listed, or all the GPUs that it acts on. AMD's go by UUID or by PCI address."""
        if self.devices is None or device.partition("@")[0] in self.devices:
            return True
        return bool(gpus) and all({gpu, *amdgpu.names([gpu])}.intersection(self.devices) for gpu in gpus)

    def _is_users_own(self, pid: int) -> bool:
        try:
            return os.stat(f"/proc/{pid}").st_uid == self.uid
        except OSError:  # it may be another container's
            return False

    def bounds(self, name: str, found: Value) -> tuple[float, float]:
        """Return the lowest and highest number allowed. By default, the knob's own floor and what was found."""
        floor = SPECS[name].policy_floor_share * float(found)
        return float(self.floors.get(name, floor)), float(self.ceilings.get(name, found))

    def objection(self, name: str, value: Value, found: Value) -> str | None:
        """Return the reason that a device which was found at one value may not get another, or None if it may."""
        if isinstance(value, str):
            if name in self.floors and is_above(name, self.floors[name], value):
                return f"The site's policy keeps {name} {self.floors[name]}. Leave it so."
            ceiling = self.ceilings.get(name, found)
            return f"The site's policy keeps {name} {ceiling}. Leave it so." if is_above(name, value, ceiling) else None
        low, high = self.bounds(name, found)
        if low <= value <= high:
            return None
        return f"The site's policy keeps {name} from {low:g} to {high:g}. Stay within that."

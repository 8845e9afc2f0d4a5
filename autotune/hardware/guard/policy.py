"""What root allows the users of the elevated guard."""

import os
import pwd
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from autotune.errors import InputError, MachineError
from autotune.hardware.inventory import Inventory
from autotune.hardware.knobs import UNITS, Knob, Value, parse_setting
from autotune.units import one_of

_RAPL_FLOOR = 0.5  # of the cap that was found


@dataclass(frozen=True)
class Policy:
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
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            limits = {key: parse_setting(document.get(key, {})) for key in ("floors", "ceilings")}
            knobs = [one_of(name, UNITS, "knob") for name in document.get("knobs", UNITS)]
            document.update(limits, knobs=knobs, uid=uid)
            policy = cls(**document)
            if not all(isinstance(each, list) for each in (policy.users, policy.devices or [])) or not isinstance(
                policy.hold, bool
            ):
                raise TypeError("users and devices are lists, and hold is true or false")
            user = pwd.getpwuid(uid).pw_name
        except (OSError, ValueError, TypeError, KeyError, AttributeError, InputError) as error:
            raise MachineError(f"The guard's policy {path} cannot be used ({error}). Ask an administrator.") from None
        if user not in policy.users:
            raise MachineError(f"{user} may not use the elevated guard. An administrator can add them to {path}.")
        return policy

    def refusal(self, knob: Knob, found: Inventory) -> str | None:
        if knob.name not in self.knobs or (
            self.devices is not None and knob.device.partition("@")[0] not in self.devices
        ):
            return "the site's policy does not allow it. Ask an administrator."
        for pid in found.tenants.get(knob.device, list)():
            if not os.path.exists(f"/proc/{pid}") or os.stat(f"/proc/{pid}").st_uid != self.uid:
                return f"another user is using {knob.device}. Wait for their job, or choose another GPU."
        return None

    def bounds(self, knob: Knob) -> tuple[float, float]:
        """Unless the policy says otherwise: never above what was found, and a floor under the CPU's caps."""
        start = float(knob.range.start)
        floor = _RAPL_FLOOR * start if knob.name in ("cpu_cap_w", "dram_cap_w") else 0
        return float(self.floors.get(knob.name, floor)), float(self.ceilings.get(knob.name, start))

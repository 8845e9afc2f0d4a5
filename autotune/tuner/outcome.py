"""What one attempt at tuning found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from autotune.hardware.knobs import Setting
from autotune.hardware.positions import Devices
from autotune.measure.change import Change, Ratio
from autotune.store.results import Balance, Candidate, Payback, TypicalHost


@dataclass(frozen=True)
class Outcome:
    """The part of a recommendation that an attempt decides. Each field means what it does in `Recommendation`."""

    verdict: Literal["change", "keep", "advice"]
    conclusive: bool
    """Whether the attempt finished, and settled the question."""
    setting: Setting = field(default_factory=dict)
    change: Change = field(default_factory=Change)
    confirmed: bool = False
    rejected: Candidate | None = None
    regions: Mapping[str, Setting] = field(default_factory=dict)
    regions_change: Change | None = None
    devices: Devices = field(default_factory=dict)
    devices_change: Change | None = None
    balance: Balance | None = None
    gain_vanishes_at_w: float | None = None
    typical_host: TypicalHost | None = None
    device_time: Ratio | None = None
    trials: int = 1
    failed_settings: Sequence[Setting] = ()
    payback: Payback | None = None
    notes: Sequence[str] = ()
    commands: Sequence[str] = ()

    def noting(self, *notes: str) -> "Outcome":
        """Return a copy with further notes."""
        return replace(self, notes=[*self.notes, *notes])

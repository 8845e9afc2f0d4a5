"""The records that a store holds. Everything read back is validated like typed input, and none of it is executed."""

import getpass
import hashlib
import json
import os
import socket
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import psutil
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PlainSerializer

from autotune.errors import InputError
from autotune.hardware.knobs import Value, parse_setting, part_of
from autotune.hardware.meters import EnergySource
from autotune.record import Record

FORMAT = 1
_IDENTITY_VERSION = 1


def _setting(written: object) -> dict[str, Value]:
    if not isinstance(written, Mapping):
        raise ValueError("a setting maps knobs to values")
    try:
        return parse_setting(written)
    except InputError as error:
        raise ValueError(str(error)) from None


def _of_a_gpu(setting: dict[str, Value]) -> dict[str, Value]:
    if any(part_of(name) != "gpu" for name in setting):
        raise ValueError("a GPU takes only the GPU's knobs")
    return setting


StoredSetting = Annotated[dict[str, int | Value], BeforeValidator(_setting), PlainSerializer(dict)]
StoredDevices = dict[NonNegativeInt, Annotated[StoredSetting, AfterValidator(_of_a_gpu)]]
Positive = Annotated[float, Field(gt=0)]


def digest_of(*parts: object) -> str:
    """Return a stable SHA-256 digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps([_IDENTITY_VERSION, *parts], sort_keys=True).encode()).hexdigest()


def now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def _pid_space() -> str:
    """Name the host and container in which our process ids are meaningful."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


class Software(Record):
    """The driver and framework versions that a job ran with."""

    driver: str | None = None
    frameworks: dict[str, str] = {}
    variables: dict[str, str] = {}
    """The allocator and XLA variables that were set: they confound a comparison of frameworks."""


class Origin(Record):
    """Who made a record, where, when and with which software."""

    user: str = Field(default_factory=_user)
    host: str = Field(default_factory=socket.gethostname)
    software: Software = Software()
    at: datetime = Field(default_factory=now)


class Identity(Record):
    """What a study is about. Studies that share a key differ only in their objective."""

    format: int = FORMAT
    workload: str
    fingerprint: str
    """Of the script's content and its redacted arguments, or of the name that the user gave."""
    shapes: list[str] = []
    hardware: dict[str, str]
    energy_source: EnergySource
    objective: str = "edp"
    family: str | None = None
    command: list[str] = []
    origin: Origin = Field(default_factory=Origin)

    @property
    def key(self) -> str:
        """A digest of the job and the machine, shared by studies that differ only in their objective."""
        return digest_of(self.fingerprint, self.shapes, self.hardware, self.energy_source)[:12]

    @property
    def study(self) -> str:
        """The study's name: workload, objective and key."""
        label = "".join(c if c.isalnum() or c in "_.+" else "-" for c in f"{self.workload[:60]}-{self.objective}")
        return f"{label.lstrip('.-')}-{self.key}"


class Measured(Record):
    """A stored reading: the time of one step, and the mean power by domain."""

    time_s: Positive
    watts: dict[str, float]
    time_error: float = 0.01
    power_error: float = 0.01
    counters: dict[str, float] = {}
    duration_s: float = 0.0

    @property
    def power_w(self) -> float:
        """The total over all domains."""
        return sum(self.watts.values())


class Trial(Record):
    """One measurement of a setting, or its failure.

    It carries the baseline of its own run, so that only comparable ratios are pooled.
    """

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    phase: Literal["baseline", "search", "confirm", "sweep"]
    setting: StoredSetting
    start: StoredSetting
    measured: Measured | None = None
    failure: str | None = None
    baseline: Measured
    meters: list[str] = []
    origin: Origin = Field(default_factory=Origin)
    regions: dict[str, StoredSetting] = {}
    """Settings that took over inside these regions."""
    devices: StoredDevices = {}
    """What single GPUs had on top of `setting`, by their position in the job."""

    @property
    def is_uniform(self) -> bool:
        """Whether `setting` held throughout and everywhere, so that the figures are a result for it."""
        return not (self.regions or self.devices)

    def as_json(self) -> dict[str, Any]:
        """Return the trial as JSON, with the keys `regions` and `devices` only if it has any."""
        return {key: value for key, value in super().as_json().items() if value or key not in ("regions", "devices")}


class Reservation(Record):
    """A setting that one worker is measuring, so that the others choose different ones."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    setting: StoredSetting
    start: StoredSetting
    until: float
    """Unix time. A worker that has not reported by then is taken for dead."""
    pid: int = Field(default_factory=os.getpid)
    pid_space: str = Field(default_factory=_pid_space)

    def stands(self, now: float) -> bool:
        """Return whether the reservation has not expired and, as far as we can tell, its worker is alive."""
        return now < self.until and (self.pid_space != _pid_space() or psutil.pid_exists(self.pid))


class Point(Record):
    """One setting's time and power, as ratios to the baseline."""

    setting: StoredSetting
    time_ratio: Positive
    power_ratio: Positive
    error: Positive


class Curve(Record):
    """A summary of a study's trials. A warm start reads these, and no other study's trials."""

    start: StoredSetting
    limits: dict[str, tuple[float, float]]
    baseline: Measured
    points: list[Point]
    shape: dict[str, dict[str, float]] = {}
    """The physical parameters fitted to the points, for the GPU and the CPU."""
    values: dict[str, list[int | Value]] = {}
    """For each knob, what the search could choose from."""


class Failure(Record):
    """A setting at which the job failed, which later searches avoid."""

    setting: StoredSetting
    reason: str
    software: Software = Software()

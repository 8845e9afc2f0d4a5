"""The messages between the tasks of a distributed job. Each is validated when it arrives.

Task 0 is the leader, and the others follow. A conversation goes:

    follower: Hello          leader: Role
    leader:   KnobsWanted    follower: KnobsAnswer
    leader:   MeasureOrder   follower: MeasureAnswer    (once for each window)
    leader:   HoldOrder or StopOrder
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, TypeAdapter

from autotune.hardware import positions
from autotune.hardware.inventory import Scope
from autotune.hardware.knobs import Setting, Value
from autotune.measure.reading import Reading
from autotune.record import Record
from autotune.store.records import StoredDevices, StoredSetting

_PARTS = TypeAdapter(tuple[StoredSetting, StoredDevices])


def _checked(written: Setting) -> Setting:
    return positions.joined(*_PARTS.validate_python(positions.split(dict(written))))


OrderedSetting = Annotated[dict[str, int | Value], BeforeValidator(_checked), PlainSerializer(dict)]
"""A setting that may differ between GPUs. Their positions count from the first of the task that gets it."""


class Heartbeat(Record):
    """Shows that the sender is alive."""

    kind: Literal["heartbeat"] = "heartbeat"


class Hello(Record):
    """Tells the leader where a task runs, and which devices it was given."""

    kind: Literal["hello"] = "hello"
    node: str
    scope: Scope
    reachable: list[str] | None = None
    """The GPUs that it can open, of which a control group may hide all but its own. None stands for all."""


class Role(Record):
    """Tells a task which devices it guards and meters."""

    kind: Literal["role"] = "role"
    scope: Scope | None
    """None if another task on its node does that."""
    is_split: bool = False
    """Whether several tasks on its node guard and meter devices."""


class KnobsWanted(Record):
    """Asks a task to claim the knobs that the search will set."""

    kind: Literal["knobs wanted"] = "knobs wanted"
    knobs: list[str]
    is_estimated: bool = False
    """Whether energy is estimated from CPU time. All tasks do as the leader, so that the two kinds are never added."""


class KnobsAnswer(Record):
    """Describes a task's hardware and the wanted knobs. It is empty from a task that owns no device."""

    kind: Literal["knobs answer"] = "knobs answer"
    hardware: dict[str, str] = {}
    start: dict[str, Value] = {}
    refused: dict[str, str] = {}
    """The reason, for each knob that cannot be set."""
    warnings: list[str] = []


class MeasureOrder(Record):
    """Asks a task to measure one window."""

    kind: Literal["measure"] = "measure"
    number: int
    setting: OrderedSetting | None
    """None asks for the baseline."""
    under: StoredSetting = {}
    """The setting to measure the baseline under."""


class NoReading(Record):
    """Says why a task could not measure a window."""

    cause: Literal["budget exhausted", "stale baseline", "error"]
    text: str


class MeasureAnswer(Record):
    """Gives the outcome of the order with this number."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")  # an error may be unbounded

    kind: Literal["measure answer"] = "measure answer"
    number: int
    outcome: Reading | NoReading


class HoldOrder(Record):
    """Asks a task to let its job finish under a setting."""

    kind: Literal["hold"] = "hold"
    setting: OrderedSetting


class StopOrder(Record):
    """Tells a task that the tuning is over."""

    kind: Literal["stop"] = "stop"


Message = Heartbeat | Hello | Role | KnobsWanted | KnobsAnswer | MeasureOrder | MeasureAnswer | HoldOrder | StopOrder
_MESSAGES: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def parse_message(data: bytes) -> Message:
    """Validate the JSON of a message. Raise pydantic's `ValidationError` if it is none of ours."""
    return _MESSAGES.validate_json(data)

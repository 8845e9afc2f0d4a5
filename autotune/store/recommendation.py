"""The result of a search, and its file."""

import html
import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError, field_validator

from autotune import paths
from autotune.errors import InputError, MachineError
from autotune.hardware import positions
from autotune.hardware.knobs import Setting, describe
from autotune.hardware.meters import EnergySource
from autotune.measure.change import Change, Ratio
from autotune.record import Record
from autotune.store.records import Measured, Origin, StoredDevices, StoredSetting
from autotune.store.results import Balance, Candidate, Payback, Robustness, TypicalHost
from autotune.units import title_of

SCHEMA = 1
_SAME_JOB = 0.2  # how far pace and power may differ between two runs of one job
_HOPELESS_INTERVAL = 1.6
_DETAILS = ("trials", "search", "study", "coverage")
_LARGEST_FILE = 4 << 20
_OPEN_QUESTION = "Open question: no gain was proved, and none was ruled out."
_MAY_LOSE = (
    "Warning: this setting may lose once the rest of the node is counted. "
    "If you pay for the whole node, tune again with --static-power WATTS."
)


class Recommendation(Record):
    """A verdict, the setting, and the evidence for it."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    study: str
    workload: str
    verdict: Literal["change", "keep", "advice"]
    setting: StoredSetting = {}
    change: Change = Change()
    confirmed: bool = False
    """Whether fresh windows, interleaved with the starting setting, proved the gain."""
    conclusive: bool | None = None
    """False when time, noise or the job's end left the question open. None in results from before this was kept."""
    coverage: float | None = None
    """The share of the job's wall time that the windows stand for. The rest, its rare pauses, is weighed back in."""
    device_time: Ratio | None = None
    """For a job that is paced from outside: how much longer its device works for each step."""
    regions: dict[str, StoredSetting] = {}
    """Settings that take the place of `setting` inside these regions."""
    regions_change: Change | None = None
    """What they gain over `setting` alone."""
    devices: StoredDevices = {}
    """By a GPU's position in the job, what it gets in place of the GPU knobs of `setting`."""
    devices_change: Change | None = None
    """What they gain over `setting` alone."""
    balance: Balance | None = None
    rejected: Candidate | None = None
    """With `keep`: the best setting found, which did not prove better."""
    objective: str
    max_slowdown: float | None = None
    static_power_w: float = 0.0
    static_power_source: Literal["given", "node meter"] | None = None
    """With a source, `change` counts the static power in energy and EDP too; without one, only in the objective."""
    price: float | None = None
    gpu_hour_price: float | None = None
    """Of one kWh, and of one GPU for an hour, where they were given."""
    typical_host: TypicalHost | None = None
    power_budget_w: float | None = None
    gain_vanishes_at_w: float | None = None
    """The unmetered power at which the longer run eats the gain. None if there is no gain, or it never does."""
    trials: int = 0
    trials_reused: int = 0
    failed_settings: list[StoredSetting] = []
    robustness: Robustness | None = None
    payback: Payback | None = None
    energy_source: EnergySource | None
    """None only when a library call could measure nothing."""
    hardware: dict[str, str]
    gpus: list[str] = []
    """The UUIDs of the GPUs that the job used, if it left some of those that it could see idle."""
    start: StoredSetting = {}
    found_caps: StoredSetting = {}
    """Under a power budget, whose most even split is the `start`: the caps as they were found."""
    searched: dict[str, int] = {}
    """For each knob, the number of values that the search could choose from."""
    baseline: Measured | None
    steps: str | None = None
    """What was counted as a step; None for whole runs."""
    notes: list[str] = []
    commands: list[str] = []
    """With `advice`: what an administrator would run."""
    origin: Origin = Field(default_factory=Origin)

    @field_validator("devices")
    @classmethod
    def _has_every_position(cls, devices: StoredDevices) -> StoredDevices:
        if sorted(devices) != list(range(len(devices))):
            raise ValueError("it must have every position, from 0")
        return dict(sorted(devices.items()))

    @classmethod
    def untuned(cls, workload: str, objective: str) -> "Recommendation":
        """Build the result of a tuning that failed."""
        about = {
            "study": "",
            "workload": workload,
            "objective": objective,
            "notes": ["Tuning failed."],
            "conclusive": False,
        }
        return cls.model_validate({**about, "verdict": "keep", "energy_source": None, "hardware": {}, "baseline": None})

    def supersedes(self, earlier: "Recommendation | None") -> bool:
        """Tell whether this takes an earlier result's place. It does, unless that is more settled and still stands."""
        return not earlier or self._settledness >= earlier._settledness or not self._leaves_standing(earlier)

    @property
    def _settledness(self) -> int:
        if self.conclusive and self.searched:
            return 2
        return 1 if self.confirmed else 0

    def _leaves_standing(self, earlier: "Recommendation") -> bool:
        """Tell whether an earlier result answers the same question, and nothing here speaks against it."""
        if not (self.baseline and earlier.baseline):
            return True
        asked = [(each.max_slowdown, each.origin.software, each.start) for each in (self, earlier)]
        now_w, then_w = self.baseline.power_w + self.static_power_w, earlier.baseline.power_w + earlier.static_power_w
        is_same_job = math.isclose(self.baseline.time_s, earlier.baseline.time_s, rel_tol=_SAME_JOB)
        has_new_failure = any(setting not in earlier.failed_settings for setting in self.failed_settings)
        is_same_node = math.isclose(now_w, then_w, rel_tol=_SAME_JOB)
        return asked[0] == asked[1] and is_same_job and is_same_node and not has_new_failure

    def save_as_latest(self) -> Path:
        """Save in the study's usual file; or beside it, if that holds a result which this does not supersede."""
        path = default_path(self.study)
        with suppress(InputError):
            path = path if self.supersedes(Recommendation.load(path)) else path.with_suffix(".open.json")
        self.save(path)
        return path

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this as a JSON file, which `load`, `autotune.applied` and `autotune exec` read."""
        try:
            paths.write_output(Path(path), json.dumps(self.as_json(), indent=2) + "\n")
        except OSError as error:
            raise MachineError(
                f"The recommendation cannot be saved as {path} ({error}). Choose another path."
            ) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recommendation":
        """Read a file that `save` or a run wrote."""
        try:
            with open(path, "rb") as file:
                return cls.parse(json.loads(file.read(_LARGEST_FILE)), str(path))
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path} cannot be read as a recommendation ({error}). Name a file that a run saved."
            ) from None

    @classmethod
    def parse(cls, document: object, where: str) -> "Recommendation":
        """Validate a JSON document. `where` names its source in an error."""
        schema = document.get("schema") if isinstance(document, dict) else None
        if isinstance(schema, int) and schema > SCHEMA:
            raise InputError(f"{where} has format {schema}, and this version reads up to {SCHEMA}. Upgrade autotune.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise InputError(f"{where} is no valid recommendation ({cause}). Tune again to make a new one.") from None

    @property
    def whole_setting(self) -> Setting:
        """All that is to be held: `setting`, with `devices` in place of its GPU knobs."""
        return positions.with_devices(self.setting, self.devices)

    @property
    def as_found(self) -> Setting:
        """Every knob's value before autotune touched the machine."""
        return {**self.start, **self.found_caps}

    @property
    def whole_change(self) -> Change:
        """What `whole_setting` does against the start."""
        return self.change.then(self.devices_change)

    @property
    def standing(self) -> str:
        """The verdict in a word or two, which tells an open question from `keep`."""
        return "open question" if self.verdict == "keep" and self.conclusive is False else self.verdict

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        if self.verdict == "keep":
            return "Keep your current settings." if self.conclusive is not False else _OPEN_QUESTION
        if self.verdict == "advice":
            advice = describe(self.whole_setting) if self.whole_setting else "keep your current settings"
            return f"Advice, predicted and not proved: {advice}"
        if self.found_caps and not self.confirmed and self.setting.items() <= self.start.items():
            return f"Change to {describe(self.setting)}, the most even split of the budget"
        if not self.confirmed:
            return f"Change to {describe(self.setting)} (confirmation incomplete)"
        doubt = " (proved, but a better setting may exist)" if self.conclusive is False else ""
        return f"Change to {'a setting for each GPU' if self.devices else describe(self.setting)}{doubt}"

    @property
    def caution(self) -> str | None:
        """What to tell whoever uses the setting, if a typical host would turn its gain into a loss."""
        if not (self.typical_host and self.whole_setting):
            return None
        objective = self.typical_host.with_devices if self.devices else self.typical_host.objective
        return _MAY_LOSE if objective and objective.ratio >= 1 else None

    def without_devices(self) -> "Recommendation":
        """Return the result with its best single setting on every GPU."""
        return self.model_copy(update={"devices": {}, "devices_change": None})

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        if self.rejected:
            rows.append(("best tried", describe(self.rejected.setting)))
        if self.devices:
            rows += [("setting", part) for part in describe(self.whole_setting).split("; ")]
        if self.rejected and self.rejected.change.edp.high > _HOPELESS_INTERVAL * self.rejected.change.edp.low:
            rows.append(("its effect", "lost in the noise"))
        elif self.setting or self.devices or self.rejected:
            change = self.rejected.change if self.rejected else self.whole_change
            rows += [("EDP", str(change.edp)), ("time", str(change.time)), ("energy", str(change.energy))]
            if self.objective not in ("edp", "time", "energy") or (
                self.static_power_w and not self.static_power_source
            ):
                rows.append(
                    (
                        title_of(self.objective) if self.objective in ("ed2p", "cost") else "objective",
                        str(change.objective),
                    )
                )
        if self.objective == "cost" and self.price and self.gpu_hour_price is not None:
            rows.append(("prices", f"{self.price:g} a kWh, and {self.gpu_hour_price:g} a GPU-hour"))
        rows += [("region", f"{name}: {describe(setting)}") for name, setting in self.regions.items()]
        if self.regions_change:
            rows.append(("by region", f"EDP a further {self.regions_change.edp}"))
        if self.devices_change:
            rows.append(("by GPU", f"EDP {self.devices_change.edp} against {describe(self.setting)} on all"))
        if self.balance:
            rows.append(("straggler", str(self.balance)))
        if self.static_power_source:
            rows.append(("node", f"{self.static_power_w:g} W beyond the metered parts ({self.static_power_source})"))
        if self.coverage is not None and self.coverage < 0.995:
            rows.append(("coverage", f"{self.coverage:.0%} of the job's time; its rare pauses are weighed back in"))
        reused = f", and {self.trials_reused} from the store" if self.trials_reused else ""
        return [
            *rows,
            (
                "joules",
                f"{self.energy_source}, for {', '.join(self.baseline.watts)}" if self.baseline else "not measured",
            ),
            ("trials", f"{self.trials}{reused}"),
            *(("failed", describe(setting)) for setting in self.failed_settings),
            *([("search", str(self.payback))] if self.payback else []),
            ("study", self.study),
        ]

    def _remarks(self) -> list[str]:
        commands = (f"  {line}" for line in self.commands)
        host = None if self.devices else self.typical_host  # it speaks of `setting` alone
        others = (line for part in (host, self.robustness) for line in str(part or "").splitlines())
        return [*self.notes, *commands, *others]

    @property
    def brief(self) -> str:
        """The result without the details that no decision hangs on."""
        table = (f"  {name:<11}{value}" for name, value in self._rows() if name not in _DETAILS)
        host = self.typical_host if self.typical_host and self.typical_host.objective.high >= 1 else None
        remarks = self.model_copy(update={"typical_host": host, "robustness": None})._remarks()
        robustness = self.robustness.brief.splitlines() if self.robustness else []
        return "\n".join([self.headline, *table, *remarks, *robustness])

    def __str__(self) -> str:
        table = (f"  {name:<11}{value}" for name, value in self._rows())
        return "\n".join([self.headline, *table, *self._remarks()])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr><th>{name}</th><td>{html.escape(value)}</td></tr>" for name, value in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._remarks())
        return f"<p><b>{html.escape(self.headline)}</b></p><table>{rows}</table>{notes}"


def default_path(study: str) -> Path:
    """Return where a study's latest recommendation is saved."""
    return paths.home() / "recommendations" / f"{Path(study).name}.json"

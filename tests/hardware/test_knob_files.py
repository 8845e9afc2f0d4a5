"""A knob is one file: dropped into a copy of the package, it works everywhere."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from autotune import paths

TOY_KNOB = """
from autotune.hardware.drivers import sysfs
from autotune.hardware.effects import MemoryClock
from autotune.hardware.knob_spec import KnobSpec
from autotune.hardware.values import Range

class Fabric(sysfs.FileKnob):
    name = "gpu_fabric_mhz"
    range = Range((500, 1000, 2000), start=2000)

    def _write(self, value):
        self._restore([int(value)])

def discover(scope, found):
    found.add_knob(Fabric(sysfs.root() / "fabric", "mhz"))

SPEC = KnobSpec(
    name=Fabric.name,
    unit="MHz",
    write_order=25,
    effect=MemoryClock(seen_counter="gpu_fabric_seen_mhz"),
    discover=discover,
    command=lambda value, gpus: f"fabric --mhz {value}",
)
"""
USE_IT = """
import json
import numpy as np
from autotune.hardware import commands, discovery, knobs
from autotune.hardware.drivers import sysfs
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
from autotune.measure.reading import Reading
from autotune.runners.validity import ignored_knob
from autotune.space.space import Space, default_axis
from autotune.surrogate.data import Observation, Situation
from autotune.surrogate.knowledge import Knowledge
from autotune.surrogate.prior import Prior

setting = knobs.parse_setting({"GPU-Fabric-MHz": "1 GHz"})
ranges = discovery.discover(Scope()).ranges()
space = Space.grid(ranges, {name: default_axis(name, known) for name, known in ranges.items()}, most=100)
prior = Prior(Situation(space.start, {}, 1, {"gpu-0": 300}), [{}, setting], Knowledge())
log_time, log_power = prior.updated([], Observation({}, 0, 0, 0.01, 0.01)).means()
windows = [Reading(1, {"gpu-0": 300}, counters={"gpu_fabric_seen_mhz": mhz}) for mhz in (2000, 1000)]

guard, file = Guard(), sysfs.root() / "fabric/mhz"
guard.open(Scope())
guard.claim(setting)
guard.set(setting)
while_set = sysfs.number(file)
guard.close()

print(json.dumps({
    "parsed": setting,
    "stages": [stage.knobs for stage in space.stages],
    "ratios": np.exp([log_time[1], log_power[1]]).tolist(),
    "ignored": [ignored_knob(setting, window, windows[0]) for window in windows],
    "commands": commands.shell_commands(setting, space.start, []),
    "written": [while_set, sysfs.number(file)],
}))
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(paths.PACKAGE, tmp_path / "copy/autotune")


def run_with(package, code):
    env = os.environ | {"PYTHONPATH": str(package.parent)}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_one_file_makes_a_knob(package, card, sysfs):
    sysfs.policy()
    sysfs.put(sysfs.root / "fabric", mhz=2000)
    (package / "hardware/knobs/gpu_fabric_mhz.py").write_text(TOY_KNOB)
    done = run_with(package, USE_IT)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["parsed"] == {"gpu_fabric_mhz": 1000}
    assert seen["stages"] == [["gpu_clock_mhz", "gpu_fabric_mhz", "gpu_cap_w"], ["cpu_freq_mhz"], ["cpu_governor"]]
    time_ratio, power_ratio = seen["ratios"]
    assert time_ratio > 1.1 and power_ratio < 0.95
    assert seen["ignored"] == ["gpu_fabric_mhz", None]
    assert seen["commands"] == [["fabric --mhz 1000"], ["fabric --mhz 2000"]]
    assert seen["written"] == [1000, 2000]


def test_a_file_that_is_not_named_after_its_knob_is_refused(package):
    (package / "hardware/knobs/fabric.py").write_text(TOY_KNOB)
    assert "knobs/fabric.py must define SPEC" in run_with(package, "import autotune.hardware.knobs").stderr


def test_settings_are_parsed_with_the_portable_standard_library_alone():
    code = (
        "import sys; sys.modules.update(fcntl=None, pwd=None, ctypes=None); sys.path.append(sys.argv[1]);"
        "from autotune.hardware.knobs import parse_setting; print(parse_setting({'gpu_cap_w': '250W'}))"
    )
    done = subprocess.run([sys.executable, "-ISc", code, paths.PACKAGE.parent], capture_output=True, text=True)
    assert done.stdout == "{'gpu_cap_w': 250}\n", done.stderr

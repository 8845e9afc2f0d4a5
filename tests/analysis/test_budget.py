import math
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.analysis.fleet import allocate
from autotune.errors import InputError, MachineError
from autotune.hardware.knobs import Range
from autotune.search.goal import Goal
from autotune.store.modules import Draw, read_modules, read_profile
from autotune.store.recommendation import Recommendation
from autotune.tuner.available import available_space
from autotune.tuner.power_budget import Budget, space_under
from tests.conftest import JOB, cli, cli_json
from tests.fakes.virtual import World, machine_in

PROFILE = 'frequency_mhz = ["1.2 GHz", "2.7 GHz"]\n[regions.solve]\ncpu_w = [55, 110]\ndram_w = ["9W", "12W"]\n'
MODULES = (
    "module;cpu_at_max_freq;dram_at_max_freq;cpu_at_min_freq;dram_at_min_freq\nlean;0,9;1;0,9;1\nleaky;1,1;1;1,1;1\n"
)
ratios = st.floats(0.8, 1.2)


@given(
    st.lists(st.builds(Draw, st.tuples(ratios, ratios), st.tuples(ratios, ratios)), min_size=1, max_size=9),
    st.floats(0, 200),
)
def test_no_plan_across_modules_exceeds_its_budget_or_a_range(modules, each_w):
    least_w = sum(50 * module.cpu[0] + 5 * module.dram[0] for module in modules)
    try:
        plan = allocate(each_w * len(modules), dict(enumerate(modules)), Draw((50, 110), (5, 12)), (1200, 2700))
    except InputError as error:
        assert each_w * len(modules) < least_w + 1e-6 and "minimum of" in str(error)
        return
    assert sum(map(sum, plan.caps_w.values())) <= each_w * len(modules) + 1e-6
    for module, (cpu_w, dram_w) in zip(modules, plan.caps_w.values(), strict=True):
        assert (
            50 * module.cpu[0] <= cpu_w <= 110 * module.cpu[1] + 1e-9
            and 5 * module.dram[0] <= dram_w <= 12 * module.dram[1] + 1e-9
        )
    assert 1200 <= plan.slowest_with_equal_shares_mhz <= plan.frequency_mhz + 1e-6 <= 2700.01


@given(st.floats(0, 4000), st.integers(1, 8), st.integers(1, 2), st.integers(150, 400))
def test_no_split_of_a_node_exceeds_its_budget_or_a_range(watts, gpus, sockets, start_w):
    ranges = {"gpu_cap_w": Range.spanning(100, 400, start_w, 5), "cpu_cap_w": Range.spanning(62.5, 205, 205, 1)}
    draws = {f"gpu-{n}": 300 for n in range(gpus)} | {
        f"{kind}-{n}": 20 for n in range(sockets) for kind in ("package", "dram")
    }
    if watts < (least_w := 100 * gpus + 82.5 * sockets):
        with pytest.raises(InputError, match=f"minimum of {math.ceil(least_w)} W"):
            Budget.of(watts, ranges, draws)
        return
    splits = Budget.of(watts, ranges, draws).splits()
    assert splits
    for split in splits:
        assert gpus * split["gpu_cap_w"] + sockets * (split["cpu_cap_w"] + 20) <= watts + 1e-6
        assert 100 <= split["gpu_cap_w"] <= start_w and split["cpu_cap_w"] in ranges["cpu_cap_w"]


def test_unequal_modules_run_at_one_pace_and_a_share_can_be_held(tmp_path, sysfs):
    (tmp_path / "p.toml").write_text(PROFILE)
    (tmp_path / "m.csv").write_text(MODULES)
    zone, _ = sysfs.zone(), sysfs.zone("0:0", "dram", constraint_0_max_power_uw=20 * 10**6)
    options = ["--profile", "p.toml", "--modules", "m.csv", "--node", "leaky", "-o", "plan.json"]
    plan = cli_json("budget", "186W", *options)["regions"]["solve"]
    assert (plan["alpha"], plan["frequency_mhz"]) == pytest.approx((0.5, 1950))
    assert plan["caps_w"]["leaky"] == pytest.approx([90.75, 10.5])
    assert cli("exec", "plan.json", "--", "cat", zone / "constraint_0_power_limit_uw").stdout == "90000000\n"
    assert "minimum of 128 W" in cli("budget", "100", *options, status=2).stderr


@pytest.mark.parametrize(
    ("read", "text"),
    [(read_modules, MODULES + "lean;1;1;1;1"), (read_modules, "a,b"), (read_profile, PROFILE.replace("55", "555"))],
)
def test_bad_files_are_refused(tmp_path, read, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="file"):
        read(tmp_path / "file")


def test_a_node_is_planned_from_its_study_and_tuned_under_its_budget():
    quick = ["--simulate", "a100", "--no-robustness", JOB, "--", "marked"]
    cli("run", "--space", "cap", "--trials", 6, *quick)
    cli("budget", "450W", "-o", "plan.json")
    planned, tuned = (
        Recommendation.load("plan.json").setting,
        cli_json("run", "--power-budget", "450W", "--trials", 4, *quick)["setting"],
    )
    for split in (planned, tuned):
        assert 440 <= split["gpu_cap_w"] + split["cpu_cap_w"] <= 450
    assert planned["gpu_cap_w"] > 250  # an even split gives it 265 W, and the host needs less than its share


def test_calibration_is_stored_and_planned_with(sysfs, tmp_path):
    policy, zones, done = sysfs.policy(), [sysfs.zone(str(n), f"package-{n}") for n in (0, 1)], threading.Event()

    def draw(joules=0.0, last=time.monotonic()):  # noqa: B008
        while not done.wait(0.005):
            watts = int((policy / "scaling_max_freq").read_text() or 800000) / 2e4
            joules, last = joules + watts * ((now := time.monotonic()) - last), now
            for zone, ratio in zip(zones, (0.9, 1.1), strict=True):
                with (zone / "energy_uj").open("r+") as file:
                    file.write(f"{int(1e9 + 1e6 * ratio * joules):<14}\n")

    threading.Thread(target=draw, daemon=True).start()
    try:
        of_node, of_job = cli_json("calibrate"), cli_json("calibrate", JOB, "--", "marked")
    finally:
        done.set()
    assert of_node.keys() >= {"schema", "modules"} and of_job.keys() >= {"schema", "file"}  # as released
    assert all(module.keys() >= {"cpu", "dram"} for module in of_node["modules"].values())
    assert read_profile(tmp_path / "profile.toml").regions["all"].cpu == pytest.approx((40, 120), rel=0.05)
    caps = cli_json("budget", "160", "--profile", "profile.toml")["regions"]["all"]["caps_w"]
    assert [cpu_w for cpu_w, _ in caps.values()] == pytest.approx([72, 88], rel=0.03)


def test_a_budget_is_refused_where_one_of_its_caps_cannot_be_set():
    world, goal = World(), Goal("time")
    world.host_w = lambda _: 100
    caps = {name: Range.spanning(100, 300, 300, step=5) for name in ("gpu_cap_w", "cpu_cap_w")}
    machine = machine_in(world, caps)
    machine.guard.claim = lambda _: {"gpu_cap_w": "no permission."}
    with pytest.raises(MachineError, match="without gpu_cap_w"):
        space_under(400, machine, available_space(machine, goal, None, print))

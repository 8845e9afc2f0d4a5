"""A job that can see more GPUs than it uses."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune.errors import InputError
from autotune.hardware import discovery
from autotune.hardware.drivers import pyrapl
from autotune.hardware.guard.client import Guard
from autotune.hardware.inventory import Scope
from autotune.job.listener import Event
from autotune.job.target import Target
from autotune.measure.counters import CounterMeans
from autotune.measure.reading import Reading
from autotune.runners.machine import Machine
from autotune.runners.validity import disturbance, ignored_knob
from autotune.store.recommendation import Recommendation
from autotune.tuner.hold import holding
from tests.conftest import wait_until
from tests.fakes.amd import AmdGpus
from tests.fakes.virtual import World, machine_in, tune_in

SLEEPER = Target(("sleep", "60"))
SETTING = {"gpu_cap_w": 200, "gpu_clock_mhz": 900}


def uuids(*cards):
    return [card.uuid.decode() for card in cards]


@contextmanager
def after_a_window(machine, cards, percents, target=SLEEPER):
    """Launches a job, which loads the cards by these percents, and samples their counters."""
    with machine.launch(target) as observer:
        for card, percent in zip(cards, percents, strict=True):
            card.busy_percent = percent
        observer.counters.poll()
        yield observer


@pytest.mark.parametrize(
    ("before", "during", "kept"),
    [
        pytest.param([0, 0, 0], [0, 97, 0], [1], id="one of three"),
        pytest.param([0, 0, 0], [2, 97, 0], [0, 1], id="light use counts"),
        pytest.param([90, 0, 0], [90, 0, 97], [2], id="another job's does not"),
        pytest.param([90, 0, 0], [100, 0, 0], [0], id="unless nothing else is busy"),
        pytest.param([0, 0, 0], [0, 0, 0], [0, 1, 2], id="none is busy"),
        pytest.param([0, 0, 0], [97, 97, 97], [0, 1, 2], id="all are"),
    ],
)
def test_the_gpus_that_the_job_uses_are_kept(host, before, during, kept):
    cards, said = [host.add(busy_percent=percent) for percent in before], []
    with Machine(said.append, guarded=False) as machine, after_a_window(machine, cards, during) as observer:
        assert machine.may_have_idle_gpus
        said.clear()
        dropped = machine.keep_to_busy_gpus(observer)
        assert list(machine.found.gpus) == uuids(*(cards[n] for n in kept))
        assert dropped == bool(machine.narrowed_to) == len(said) == (len(kept) < 3)
        assert not machine.may_have_idle_gpus


def test_among_gpus_that_were_all_busy_the_one_with_a_new_process_is_the_jobs(host):
    cards = [host.add(), host.add()]
    with Machine(print, guarded=False) as machine, machine.launch(SLEEPER) as observer:
        cards[1].foreign_pid = os.getpid()
        observer.counters.poll()
        machine.keep_to_busy_gpus(observer)
        assert machine.narrowed_to == uuids(cards[1])


def test_all_are_kept_when_utilisation_cannot_be_read(host):
    cards = [host.add(busy_percent=0) for _ in range(2)]
    host.fail(GetUtilizationRates=3)
    with Machine(print, guarded=False) as machine, after_a_window(machine, cards, [97, 0]) as observer:
        assert not machine.keep_to_busy_gpus(observer)


def test_idle_gpus_are_not_locked_written_metered_or_averaged_in(host, sysfs):
    sysfs.zone()
    cards = [host.add("H100 80GB HBM3" if n else "A100-SXM4-80GB", busy_percent=0) for n in range(8)]
    with Machine(print) as machine, after_a_window(machine, cards, [80] + [0] * 7) as observer:
        assert machine.keep_to_busy_gpus(observer)
        assert not machine.claim(SETTING)
        machine.apply(SETTING)
        assert cards[0].state == (200_000, 900, 0)
        assert machine.domains == [trace.meter.domain for trace in observer.energy.traces] == ["gpu-0", "package-0"]
        assert (machine.hardware["gpu"], machine.ranges["gpu_cap_w"].start) == ("1 x A100-SXM4-80GB", 500)
        assert [counters["gpu_clock_seen_mhz"] for counters in machine.idle_counters] == [1410]
        observer.counters.poll()
        assert observer.counters.means()["gpu_busy"] == pytest.approx(0.8)
        assert not any(card.writes for card in cards[1:])
        other = Guard()
        try:
            other.open(Scope("1"))
            assert not other.claim(SETTING)
        finally:
            other.close()


def test_an_installed_guard_that_cannot_narrow_keeps_all_and_says_so(host, monkeypatch):
    cards, said, ask = [host.add(busy_percent=0) for _ in range(2)], [], Guard._ask
    monkeypatch.setattr(Guard, "_ask", lambda self, op, **rest: ask(self, op=op.replace("narrow", "unknown"), **rest))
    with Machine(said.append) as machine, after_a_window(machine, cards, [97, 0]) as observer:
        assert not machine.keep_to_busy_gpus(observer)
        assert len(machine.found.gpus) == 2 and "install-guard" in said[-1]


def test_a_region_that_is_open_while_gpus_are_dropped_does_no_harm(host):
    cards = [host.add(busy_percent=0) for _ in range(2)]
    with Machine(print, guarded=False) as machine, after_a_window(machine, cards, [0, 97]) as observer:

        def report(kind):
            observer.regions.add([Event(1, kind, at_s := observer.clock.now(), "train")], observer.energy)
            while observer.energy.lagging(at_s):
                observer.look()
            observer.regions.add([], observer.energy)

        report("enter")
        machine.keep_to_busy_gpus(observer)
        assert observer.regions.position.outermost == "train"
        for kind in ("leave", "enter", "leave"):
            report(kind)
        assert list(observer.regions.totals["train"].joules) == ["gpu-1"]


def test_the_jobs_environment_stays_as_the_user_gave_it(host, monkeypatch):
    cards = [host.add() for _ in range(3)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    script = "import os; open('seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])"
    with Machine(print, guarded=False) as machine:
        machine.narrow(uuids(cards[1]))
        with machine.launch(Target((sys.executable, "-c", script))) as observer:
            observer.start()
            seen = wait_until(lambda: Path("seen").exists() and Path("seen").read_text())
    assert seen == "2,1"


def test_narrowing_after_a_setting_puts_the_dropped_gpu_back(host):
    kept, dropped = host.add(), host.add()
    with Machine(print) as machine:
        machine.claim(SETTING)
        machine.apply(SETTING)
        machine.narrow(uuids(kept))
        assert (kept.state, dropped.state) == ((200_000, 900, 0), (500_000, 0, 0))
        with pytest.raises(InputError, match="job's GPUs"):
            machine.narrow(uuids(dropped))


def test_an_amd_gpu_is_dropped_with_its_knobs_and_meter(sysfs):
    device = sysfs.amd_machine()
    found = discovery.discover(Scope())
    assert found.with_gpus([device.name]) == found
    rest = found.with_gpus([])
    names = [*(knob.name for knob in rest.knobs), *(meter.domain for meter in rest.meters)]
    assert names and not any(name.startswith("gpu") for name in names)


def test_neighbours_are_the_busy_gpus_that_are_not_the_jobs(host, monkeypatch):
    own, dropped, outside, _ = (host.add(busy_percent=percent) for percent in (97, 60, 60, 0))
    dropped.limit_mw, outside.limit_mw = 200_000, 300_000
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with Machine(print, guarded=False) as machine:
        assert machine.neighbours() == pytest.approx((1, 300), abs=0.01)
        machine.narrow(uuids(own))
        assert machine.neighbours() == pytest.approx((2, 500), abs=0.01)
        host.fail(GetUtilizationRates=3)
        assert machine.neighbours() == (0, 0.0)


def test_a_gpu_that_cannot_be_tuned_or_counted_is_named_once(card, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1a2b")
    said = []
    with Machine(said.append, guarded=False) as machine:
        machine.pin_under(os.getpid())
        assert not machine.job_has_strayed()
    assert len(said) == 1 and "MIG instance" in said[0]


def test_a_job_that_computes_outside_its_scope_is_noticed(host, sysfs, monkeypatch):
    _, other, idle = host.add(), host.add(), host.add(busy_percent=0)
    amd, said = AmdGpus(sysfs), []
    device = amd.add(0x10)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with Machine(said.append, guarded=False) as machine:
        machine.pin_under(os.getpid())
        other.foreign_pid, idle.foreign_pid = 1, os.getpid()
        assert not machine.job_has_strayed()
        other.foreign_pid = os.getpid()
        sysfs.put(amd.kfd / f"proc/{os.getpid()}/queues/0", gpuid=4128)
        assert machine.job_has_strayed()
    assert device.name in said[0] and uuids(other)[0] in said[1]


def test_an_amd_gpu_that_is_busy_with_a_strangers_work_is_dropped(sysfs):
    amd = AmdGpus(sysfs)
    devices = [amd.add(bus) for bus in (0x10, 0x20)]
    with Machine(print, guarded=False) as machine:
        observer = machine.watch(SimpleNamespace(), os.getpid())
        for device, pid, gpu_id in zip(devices, (1, os.getpid()), (4128, 4129), strict=True):
            sysfs.put(device, gpu_busy_percent=90)
            sysfs.put(amd.kfd / f"proc/{pid}/queues/0", gpuid=gpu_id)
        observer.counters.poll()
        machine.keep_to_busy_gpus(observer)
        assert machine.narrowed_to == [devices[1].name]


def test_pyrapl_meters_only_the_jobs_sockets(card, sysfs, monkeypatch):
    for socket in (0, 1):
        sysfs.policy(socket, package=socket)
        sysfs.zone(str(socket), f"package-{socket}")
    theirs = [SimpleNamespace(domain=f"package-{socket}") for socket in (0, 1)]
    monkeypatch.setattr(pyrapl, "meters", lambda: theirs)
    for cpus, expected in (([1], theirs[1:]), ([], [])):
        with Machine(print, meter="pyrapl", guarded=False, scope=Scope(cpus=cpus)) as machine:
            assert machine.found.meters[1:] == expected


def test_no_gpu_is_set_for_a_job_that_has_left_its_scope(store):
    world = World()
    machine = machine_in(world)
    machine._outsiders = SimpleNamespace(used_by=lambda pids: ["GPU-other"])
    result = tune_in(world, store, machine=machine)
    assert not any(world.tried) and not result.conclusive and "GPU-other" in result.notes[-1]


def recommendation_for(gpus):
    fields = {"setting": SETTING, "gpus": gpus, "hardware": discovery.hardware_of(discovery.discover(Scope("0")))}
    return Recommendation.untuned("job", "edp").model_copy(update=fields)


def test_a_recommendation_is_held_on_the_gpus_that_its_job_used(host):
    cards = [host.add() for _ in range(8)]
    with Machine(print) as machine, holding(machine, recommendation_for(uuids(cards[5])), print):
        assert cards[5].state == (200_000, 900, 0)
    assert [card for card in cards if card.writes] == [cards[5]]


def test_on_another_node_the_jobs_gpus_must_be_named(host, monkeypatch):
    cards, recommendation = [host.add(), host.add()], recommendation_for(["GPU-elsewhere"])
    with (
        Machine(print) as machine,
        pytest.raises(InputError, match="CUDA_VISIBLE"),
        holding(machine, recommendation, print),
    ):
        pass
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with Machine(print) as machine, holding(machine, recommendation, print):
        assert [card.lock_mhz for card in cards] == [0, 900]


def reading_now():
    counters = CounterMeans(discovery.discover(Scope()).gauges)
    counters.poll()
    return Reading(1, {}, counters=counters.means())


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("reasons", 0x20, "heat"), ("reasons", 0x88, "power brake"), ("foreign_pid", 99, "another")],
)
def test_one_disturbed_gpu_of_eight_is_noticed(host, field, value, words):
    cards = [host.add() for _ in range(8)]
    setattr(cards[0], field, value)  # so from the start, which is no disturbance and must hide none
    baseline = reading_now()
    assert disturbance(reading_now(), baseline) is None
    setattr(cards[6], field, value)
    assert words in disturbance(reading_now(), baseline)


def test_one_gpu_of_eight_that_ignores_a_lock_is_noticed(host):
    cards = [host.add() for _ in range(8)]
    baseline, setting = reading_now(), {"gpu_clock_mhz": 1005}
    for card in cards:
        card.lock_mhz = 1005
    assert ignored_knob(setting, reading_now(), baseline) is None
    cards[3].ignores_lock = True
    assert ignored_knob(setting, reading_now(), baseline) == "gpu_clock_mhz"

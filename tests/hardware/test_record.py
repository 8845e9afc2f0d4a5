"""One record of what is changed on a host: across homes, accounts, containers and releases."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import paths
from autotune.cli.measure import _report_failed_repairs
from autotune.hardware import discovery
from autotune.hardware.drivers.sysfs import identity
from autotune.hardware.guard import client, locks, record
from autotune.hardware.guard.client import journal_folder
from autotune.hardware.guard.journal import Entry, Journal
from autotune.hardware.guard.leases import Leases
from autotune.hardware.guard.locks import Busy, Locks
from autotune.hardware.guard.server import Server
from autotune.hardware.inventory import Inventory, Scope
from autotune.runners.machine import Machine
from autotune.tuner.hold import typed_recommendation
from tests.conftest import apply, cli, descendant, kill
from tests.fakes.gpus import Host
from tests.fakes.servers import require

NOBODY = 65534
SUDO = {"SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)}


def test_a_second_home_sees_the_first_ones_change_and_restores_the_original(card, guard_of, monkeypatch):
    apply(guard_of(), gpu_cap_w=300)
    monkeypatch.setenv("AUTOTUNE_HOME", "another")
    with pytest.raises(Busy, match="still set by `autotune apply`"):
        guard_of()
    assert client.restore().restored
    assert card.limit_mw == 500_000


@pytest.mark.parametrize(("host_name", "limit_mw"), [({}, 400_000), ({"host": "another"}, 250_000)])
def test_what_the_release_left_in_a_home_is_restored_on_its_own_host(card, guard_of, host_name, limit_mw):
    card.limit_mw = 250_000
    entry = Entry(card.uuid.decode(), "gpu_cap_w", [400_000], [250_000], held=True, **host_name)
    Journal(paths.home() / "journal").put(entry)
    assert len(client.still_changed()) == (not host_name)
    client.restore()
    assert card.limit_mw == limit_mw


def test_what_a_container_left_in_the_hosts_record_is_restored(card):
    card.limit_mw = 250_000
    Journal(journal_folder()).put(Entry(card.uuid.decode(), "gpu_cap_w", [400_000], [250_000], host="container"))
    client.restore()
    assert card.limit_mw == 400_000


@pytest.fixture
def home_on_a_volume(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        monkeypatch.setenv("AUTOTUNE_HOME", home)
        yield home


def test_a_container_that_lost_its_record_is_repaired_from_its_home(card, home_on_a_volume, guard_of):
    guard = guard_of()
    guard.set({"gpu_cap_w": 250, "gpu_clock_mhz": 900})
    kill(guard)
    shutil.rmtree(record.state_folder())
    assert len(client.repair_leftovers().restored) == 2
    assert (card.state, client.still_changed()) == ((500_000, 0, 0), [])


def test_a_backup_does_not_bring_back_what_another_home_has_restored(card, home_on_a_volume, guard_of, monkeypatch):
    apply(guard_of(), gpu_cap_w=300)
    with monkeypatch.context() as patch:
        patch.setenv("AUTOTUNE_HOME", "another")
        client.restore()
    card.limit_mw = 300_000  # now an administrator's
    assert (client.restore().restored, card.limit_mw) == ([], 300_000)
    assert not list(Path(home_on_a_volume).rglob("*.json"))


def test_a_stand_in_that_is_made_again_has_a_new_record(tmp_path):
    (folder := tmp_path / "made again").mkdir()
    first = record._identity(folder)
    if subprocess.run(["stat", "-fc%T", folder], capture_output=True, text=True).stdout.startswith("overlay"):
        pytest.skip("overlayfs shows no generations")
    folder.rmdir()
    folder.mkdir()
    assert record._identity(folder) != first


def test_a_truncated_entry_is_an_error_and_blocks_only_its_device(host, guard_of):
    cards = [host.add(), host.add()]
    guard = guard_of()
    guard.set({"gpu_cap_w": 200})
    kill(guard)
    (file,) = journal_folder().glob(f"*{cards[0].uuid.decode()}*")
    file.write_text(file.read_text()[:40])
    assert str(file) in guard.close().failures[0]
    assert [card.limit_mw for card in cards] == [200_000, 500_000]
    assert str(file) in cli("restore", status=1).stderr
    with pytest.raises(Busy, match="damaged"):
        guard_of()
    guard_of(scope=Scope("1")).set({"gpu_cap_w": 200})


def test_a_run_that_can_only_advise_holds_no_lock(host, card, guard_of):
    host.deny()
    guard_of()
    assert not locks.in_use(card.uuid.decode())


@pytest.mark.parametrize("is_held", [True, False])
def test_the_epilog_restores_while_someone_holds_the_lock(card, guard_of, monkeypatch, tmp_path, is_held):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    guard = guard_of()
    guard.set({"gpu_cap_w": 250})
    guard.hold() if is_held else None
    kill(guard)
    others = Locks("another user", tmp_path / "their locks")
    others.take(card.uuid.decode())
    script = (paths.PACKAGE / "slurm/epilog.sh").read_text().replace("@AUTOTUNE@", f"{sys.executable} -m autotune")
    script = script.replace("/run/autotune", str(record.state_folder()))
    subprocess.run(["bash", "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(paths.PACKAGE.parent)})
    others.release_all()
    assert card.limit_mw == 500_000


def test_the_epilog_looks_where_root_keeps_its_journal_without_run(tmp_path):
    script = (paths.PACKAGE / "slurm/epilog.sh").read_text().replace("@AUTOTUNE@", "echo")
    script = script.replace("/run/autotune", f"{tmp_path}/run").replace("{/var,}", f"{tmp_path}{{/var,}}")
    assert not subprocess.check_output(["bash", "-c", script])
    Journal(tmp_path / "var/tmp/autotune-0/journal").put(Entry("GPU-0", "gpu_cap_w", [1]))
    assert subprocess.check_output(["bash", "-c", script]).startswith(b"restore")


@pytest.mark.parametrize("job", [None, "7"])
def test_restore_fails_if_the_device_cannot_be_seen(host, card, guard_of, monkeypatch, job):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    apply(guard_of(), gpu_cap_w=250)
    host.fail(GetUUID=15)
    assert "not visible" in client.restore(job).failures[0]


@pytest.mark.parametrize("spoiler", ["file", "link", "fifo inside", "link inside"])
def test_a_spoilt_folder_of_shared_locks_blocks_nobody(tmp_path, monkeypatch, spoiler):
    shared, victim = tmp_path / "shared", tmp_path / "victim"
    victim.write_text("mine")
    if "inside" in spoiler:
        shared.mkdir()
    spoilt = shared / "GPU-0.lock" if "inside" in spoiler else shared
    {"file": spoilt.touch, "link": lambda: spoilt.symlink_to(victim), "fifo": lambda: os.mkfifo(spoilt)}[spoiler[:4]]()
    monkeypatch.setattr(locks, "_shared_folder", lambda: shared)
    first = Locks("the first", tmp_path / "own")
    first.take("GPU-0")
    with pytest.raises(Busy, match="the first"):
        Locks("the second", tmp_path / "own").take("GPU-0")
    first.release_all()
    assert victim.read_text() == "mine"


@pytest.fixture
def open_host(nvml_folder, monkeypatch):
    """A machine that a user without root can reach too, with a Python that they may run."""
    python = f"/usr/bin/python3.{sys.version_info.minor}"
    is_readable = all(folder.stat().st_mode & 1 for folder in paths.PACKAGE.parents)
    require("needs root, and a system Python of this version", python if is_readable else "no such program", root=True)
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o777)
        (top / "sys").mkdir()
        shutil.copy(nvml_folder / "libnvidia-ml.so.1", top)
        card = Host.at(top / "nvml").add()
        (top / "nvml").chmod(0o666)
        code = os.pathsep.join([str(paths.PACKAGE.parent), sysconfig.get_path("purelib")])
        variables = {"AUTOTUNE_SYSFS": top / "sys", "FAKE_NVML": top / "nvml", "AUTOTUNE_HOME": top / "home"}
        for variable, value in (variables | {"LD_LIBRARY_PATH": top, "PYTHONPATH": code}).items():
            monkeypatch.setenv(variable, str(value))

        def start(*words, user=None, **env):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            return subprocess.Popen(
                [python, "-m", "autotune", *words], user=user, cwd=top, env=os.environ | env, **pipes
            )

        def run(*words, **options):
            process = start(*words, **options)
            return process.communicate()[0], process.returncode

        yield SimpleNamespace(card=card, top=top, start=start, run=run)
        for _, journal in record.every_journal():
            if "stand-ins" in journal.parts:
                shutil.rmtree(journal.parent)


def test_after_sudo_apply_the_user_is_given_the_command_and_root_restores(open_host):
    for expected in (0, 1):  # the second finds the first's change
        said, status = open_host.run("apply", "--setting", "gpu_cap_w=300", **SUDO)
        assert ("`sudo autotune restore`" in said, status) == (True, expected)
    said, status = open_host.run("restore", user=NOBODY)
    assert ("Run `sudo autotune restore`" in said, "Nothing to" in said, status) == (True, False, 1)
    assert "Run `sudo autotune restore`" in open_host.run("doctor", user=NOBODY, AUTOTUNE_READ_ONLY="1")[0]
    assert open_host.card.limit_mw == 300_000
    assert open_host.run("restore")[1] == 0
    assert open_host.card.limit_mw == 500_000


def test_root_neither_replays_nor_overwrites_a_users_change(open_host, guard_of):
    assert open_host.run("apply", "--setting", "gpu_cap_w=300", user=NOBODY)[1] == 0
    with pytest.raises(Busy, match="sudo -u nobody autotune restore"):
        guard_of()
    assert "sudo -u nobody autotune restore" in client.restore().failures[0]
    assert open_host.card.limit_mw == 300_000
    open_host.run("restore", user=NOBODY)
    assert open_host.card.limit_mw == 500_000


def test_a_users_entry_neither_blocks_the_prolog_nor_fails_the_epilog(open_host, guard_of, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert open_host.run("apply", "--setting", "gpu_cap_w=300", user=NOBODY, CUDA_VISIBLE_DEVICES="0")[1] == 0
    undone = client.restore("7")
    assert (len(undone.warnings), undone.failures) == (1, [])
    monkeypatch.setenv("SLURM_SCRIPT_CONTEXT", "prolog_slurmd")
    guard_of().set({"gpu_cap_w": 250})
    assert open_host.card.limit_mw == 250_000


def test_a_guard_that_is_killed_under_sudo_leaves_the_command_that_restores(open_host):
    hardware = discovery.hardware_of(Inventory(gpus={"GPU-0": open_host.card.name.decode()}))
    saved = {"study": "", "workload": "", "verdict": "change", "objective": "edp", "setting": {"gpu_cap_w": 300}}
    saved |= {"energy_source": None, "baseline": None, "hardware": hardware}
    (open_host.top / "best.json").write_text(json.dumps(saved))
    process = open_host.start("exec", "best.json", "--", "sh", "-c", "echo up; read _", **SUDO)
    assert "up\n" in iter(process.stdout.readline, "")
    kill(descendant(process.pid, "guard.server"))
    assert "Run `sudo autotune restore`" in process.communicate("\n")[0]
    assert open_host.card.limit_mw == 300_000
    client.restore()
    assert open_host.card.limit_mw == 500_000


def test_under_sudo_no_file_is_read_as_root(open_host):
    for name, text in {"secret.csv": "secret\n1\n", "pyproject.toml": "[tool.autotune]\nstatic-power='secret'"}.items():
        (open_host.top / name).write_text(text)
        (open_host.top / name).chmod(0o600)
    assert "not readable" in open_host.run("counters", "secret.csv", **SUDO)[0]
    assert "secret" not in open_host.run("run", "--meter", "none", **SUDO)[0]


def own_record():
    return record.Record(record.state_folder(), os.geteuid())


def test_a_repair_tells_the_old_value_of_a_knob_that_it_leaves_to_another(card):
    own_record().journal.put(Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000]))
    card.limit_mw, said = 250_000, []
    with Machine(said.append):
        assert "found at 500 W" in said[0] and card.limit_mw == 250_000


@pytest.mark.parametrize("trouble", ["COULD NOT BE RESTORED", "changed by someone else"])
def test_a_release_that_must_not_fail_a_real_run_still_warns(host, card, trouble):
    said = []
    with Machine(said.append) as machine:
        machine.claim(["gpu_cap_w"])
        machine.apply({"gpu_cap_w": 400})
        host.deny() if "RESTORED" in trouble else setattr(card, "limit_mw", 250_000)
        machine.release(quietly=True)
    assert said[0].startswith("Warning") and trouble in said[0]


def test_an_invalid_old_value_names_its_file(card):
    own_record().journal.put(entry := Entry(card.uuid.decode(), "gpu_cap_w", [], [300_000]))
    assert own_record().journal.path(entry) in cli("restore", status=1).stderr


def test_roots_damaged_entry_keeps_every_account_off_the_device(card, tmp_path):
    (tmp_path / f"host.{card.uuid.decode()}.gpu_cap_w.json").write_text("{")
    users = record.Record(record.state_folder(), NOBODY)
    users.of_others = lambda: [(0, Journal(tmp_path, is_local=True))]
    with pytest.raises(Busy, match="damaged"):
        Leases(lambda: discovery.discover(Scope()), users, users.locks("test")).claim(["gpu_cap_w"])


def test_a_user_of_the_elevated_guard_still_restores_their_own_change(card, tmp_path, monkeypatch):
    own_record().journal.put(Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000], held=True))
    card.limit_mw = 300_000
    (tmp_path / "sudo").write_text("#!/bin/sh\nread _; echo '{}'\n")  # root has nothing to restore
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(client.install, "chosen", lambda: tmp_path)
    assert client.restore().restored
    assert card.limit_mw == 500_000


def test_an_entry_that_is_being_rewritten_is_not_damaged(tmp_path, monkeypatch):
    journal, entry = Journal(tmp_path / "journal"), Entry("GPU-a", "gpu_cap_w", [500_000])
    journal.put(entry)
    os.truncate(journal.path(entry), 20)
    monkeypatch.setattr("time.sleep", lambda _: journal.put(entry))
    assert journal.damaged() == []


def test_what_another_account_left_in_the_home_is_named_and_not_replayed(card):
    require("needs root", root=True)
    card.limit_mw = 300_000
    journal, entry = Journal(paths.home() / "journal"), Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000])
    journal.put(entry)
    os.chown(journal.path(entry), NOBODY, NOBODY)
    assert "sudo -u nobody autotune restore" in client.restore().failures[0]
    assert card.limit_mw == 300_000


def test_a_guard_whose_tuner_is_gone_prints_what_it_leaves_to_another(card, capfd, guard_of):
    guard = guard_of()
    guard.set({"gpu_cap_w": 300})
    card.limit_mw = 333_000
    guard._pipe._process.stdout.close()
    guard.close()
    assert "was found at 500 W" in capfd.readouterr().err


def test_measure_stops_at_a_failed_repair_only_of_its_own_device(host, card):
    own_record().journal.put(Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000]))
    card.limit_mw = 300_000
    host.deny()
    error = cli("measure", "--", "true", status=1).stderr
    assert "COULD NOT BE RESTORED" in error
    _report_failed_repairs([error], Inventory(gpus={"GPU-another": "A100"}))


def test_a_value_above_another_tuners_cap_names_that_tuner(card, guard_of):
    guard_of().set({"gpu_cap_w": 300})
    with Machine(print) as machine, pytest.raises(Busy, match="in use by autotune"):
        typed_recommendation("gpu_cap_w=480", machine)


def test_under_sudo_roots_entry_in_a_home_is_named_with_a_command_that_works(card, monkeypatch):
    require("needs root", root=True)
    card.limit_mw = 300_000
    Journal(paths.home() / "journal").put(Entry(card.uuid.decode(), "gpu_cap_w", [500_000], [300_000], held=True))
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    (failure,) = client.restore().failures
    assert card.limit_mw == 300_000
    _sudo, *env, name, command = shlex.split(failure.split("`")[1])
    subprocess.run([*env, sys.executable, "-m", name, command], check=True)
    assert card.limit_mw == 500_000


def test_the_userspace_governor_is_not_replaced(sysfs, guard_of):
    sysfs.policy(scaling_governor="userspace")
    assert "userspace" in guard_of(()).claim(["cpu_governor"])["cpu_governor"]


def test_turbo_is_refused_over_another_accounts_ceiling_outside_the_scope(sysfs, tmp_path):
    sysfs.policy(0)
    theirs = sysfs.policy(1, scaling_max_freq=1200000)
    sysfs.put(sysfs.cpus / "intel_pstate", no_turbo=0)
    journal, ours = Journal(tmp_path / "theirs"), own_record()
    journal.put(Entry(identity(theirs), "cpu_freq_mhz", [2400000, 800000], [1200000, 800000]))
    ours.of_others = lambda: [(NOBODY, journal)]
    server = Server(ours)
    server.answer({"op": "open", "holder": "test", "scope": {"cpus": [0]}, "lease_s": 10})
    with pytest.raises(Busy, match="cpu_freq_mhz"):
        server.answer({"op": "claim", "knobs": ["cpu_boost"]})
